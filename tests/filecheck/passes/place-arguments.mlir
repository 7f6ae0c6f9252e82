// RUN: shardwright-opt %s -p sw-place-arguments | filecheck %s

// The argument takes the caller's layout and pins, and its user still gets it whole.
// CHECK:      %w: !sw.tensor<bf16[8@tp]> param "w" {pins = [{axis = "tp"}], rests_in = "f32"}
// CHECK-NEXT: %b: !sw.tensor<bf16[8]> shared "b")
// CHECK-NEXT: %[[WHOLE:.*]] = sw.reshard %w {to = <bf16[8]>}
// CHECK-NEXT: sw.add %[[WHOLE]], %b
sw.func @held_split mesh(tp = 2) (
    %w: !sw.tensor<bf16[8]> param {given = {type = <f32[8@tp]>, pins = [{axis = "tp"}]}},
    %b: !sw.tensor<bf16[8]> param {given = {type = <bf16[8]>, shared = true}}) {
  %y = sw.add %w, %b : !sw.tensor<bf16[8]>
  sw.output %y
}

// RUN: shardwright-opt %s -p sw-simplify | filecheck %s

// CHECK-LABEL: @slices_that_tile
// CHECK:       %[[A:.*]], %[[B:.*]] = sw.split %x {dim = 0, sizes = [2, 4]}
// CHECK-NEXT:  %[[BOTH:.*]] = sw.concat %[[B]], %[[A]]
// CHECK-NEXT:  sw.output %[[BOTH]]
sw.func @slices_that_tile (%x: !sw.tensor<f32[6]>) {
  %a = sw.slice %x {dim = 0, start = 0, length = 2} : !sw.tensor<f32[2]>
  %b = sw.slice %x {dim = 0, start = 2, length = 4} : !sw.tensor<f32[4]>
  %late = sw.pad %a {dim = 0, before = 4, after = 0} : !sw.tensor<f32[6]>
  %early = sw.pad %b {dim = 0, before = 0, after = 2} : !sw.tensor<f32[6]>
  %y = sw.add %late, %early : !sw.tensor<f32[6]>
  sw.output %y
}

// Widening and narrowing again is exact, and the other way round is not.
// CHECK-LABEL: @casts
// CHECK:       sw.cast %wide {dtype = "bf16"}
// CHECK-NEXT:  sw.cast
// CHECK-NEXT:  sw.output %narrow
sw.func @casts (%narrow: !sw.tensor<bf16[4]>, %wide: !sw.tensor<f32[4]>) {
  %a = sw.cast %narrow {dtype = "f32"} : !sw.tensor<f32[4]>
  %b = sw.cast %a {dtype = "bf16"} : !sw.tensor<bf16[4]>
  %c = sw.cast %wide {dtype = "bf16"} : !sw.tensor<bf16[4]>
  %d = sw.cast %c {dtype = "f32"} : !sw.tensor<f32[4]>
  sw.output %b
  sw.output %d {slot = 1}
}

// Equal ops merge within a phase. What backward recomputes stays.
// CHECK-LABEL: @recomputation
// CHECK:       %[[E:.*]] = sw.exp %x
// CHECK-NEXT:  sw.mul %[[E]], %[[E]]
// CHECK:       sw.backward
// CHECK-NEXT:  sw.exp %x
sw.func @recomputation (%x: !sw.tensor<f32[4]>) {
  %a = sw.exp %x : !sw.tensor<f32[4]>
  %b = sw.exp %x : !sw.tensor<f32[4]>
  %y = sw.mul %a, %b : !sw.tensor<f32[4]>
  sw.output %y
  %g = sw.backward %y : !sw.tensor<f32[4]>
  %again = sw.exp %x : !sw.tensor<f32[4]>
  %dx = sw.mul %g, %again : !sw.tensor<f32[4]>
  sw.grad %dx {of = "x"}
}

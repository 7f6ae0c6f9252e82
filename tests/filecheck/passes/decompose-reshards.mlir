// RUN: shardwright-opt %s -p sw-decompose-reshards | filecheck %s

// Cutting first leaves less to gather.
// CHECK-LABEL: @to_another_axis
// CHECK:       %[[CUT:.*]] = sw.shard %x {axes = ["b"]
// CHECK-NEXT:  sw.all_gather %[[CUT]] {axes = ["a"]
sw.func @to_another_axis mesh(a = 2, b = 3) (%x: !sw.tensor<f32[600@a, 600]>) {
  %y = sw.reshard %x {to = <f32[600, 600@b]>} : !sw.tensor<f32[600, 600@b]>
  sw.output %y
}

// CHECK-LABEL: @nested_the_other_way
// CHECK:       sw.permute %x
// CHECK-NEXT:  sw.output
sw.func @nested_the_other_way mesh(a = 2, b = 2) (%x: !sw.tensor<f32[10@(a, b)]>) {
  %y = sw.reshard %x {to = <f32[10@(b, a)]>} : !sw.tensor<f32[10@(b, a)]>
  sw.output %y
}

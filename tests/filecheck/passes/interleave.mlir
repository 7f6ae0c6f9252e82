// RUN: shardwright-opt %s -p sw-partition,sw-interleave,sw-schedule | filecheck %s
// RUN: shardwright-opt %s -p sw-partition,sw-interleave{least_bytes=1000} | filecheck %s --check-prefix=SMALL

// One half's product runs while the other's sum travels, and the halves meet only at the output.
// CHECK-LABEL: @two_layers
// CHECK:       sw.matmul {{.*}} : !sw.tensor<f32[3, 8] varying[tp]>
// CHECK-NEXT:  %[[FIRST:.*]] = sw.all_reduce
// CHECK:       sw.matmul {{.*}} : !sw.tensor<f32[2, 8] varying[tp]>
// CHECK-NEXT:  %[[SECOND:.*]] = sw.all_reduce
// CHECK-NEXT:  sw.wait %[[FIRST]]
// CHECK-NEXT:  sw.matmul {{.*}} : !sw.tensor<f32[3, 8] varying[tp]> of (3, 16@tp)
// CHECK-NEXT:  sw.matmul
// CHECK-NEXT:  sw.all_reduce
// CHECK-NEXT:  sw.wait %[[SECOND]]
// CHECK:       sw.concat
// CHECK-NEXT:  sw.output

// SMALL-NOT: sw.slice
sw.func @two_layers mesh(tp = 2) {plan = [{axis = "tp", role = "tensor"}]} (
    %x: !sw.tensor<f32[5, 16@tp]>, %down: !sw.tensor<f32[16@tp, 8]> param, %up: !sw.tensor<f32[8, 16@tp]> param) {
  %terms = sw.matmul %x, %down : !sw.tensor<f32[5, 8] partial[tp]>
  %y = sw.reshard %terms {to = <f32[5, 8]>} : !sw.tensor<f32[5, 8]>
  %wide = sw.matmul %y, %up : !sw.tensor<f32[5, 16@tp]>
  %more = sw.matmul %wide, %down : !sw.tensor<f32[5, 8] partial[tp]>
  %z = sw.reshard %more {to = <f32[5, 8]>} : !sw.tensor<f32[5, 8]>
  sw.output %z
}

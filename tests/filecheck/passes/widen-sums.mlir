// RUN: shardwright-opt %s -p sw-propagate,sw-widen-sums | filecheck %s

// Each rank's part is computed and sent in f32, and the total is rounded once.
// CHECK-LABEL: @split_sum
// CHECK:       %[[WIDE:.*]] = sw.cast %x {dtype = "f32"}
// CHECK-NEXT:  sw.sum %[[WIDE]] {{.*}} partial[tp]
// CHECK:       %[[TOTAL:.*]] = sw.reshard {{.*}} !sw.tensor<f32[4, 1]>
// CHECK-NEXT:  sw.cast %[[TOTAL]] {dtype = "f16"}
sw.func @split_sum mesh(tp = 2) (%x: !sw.tensor<f16[4, 4096@tp]>) {
  %s = sw.sum %x {dims = [1]} : !sw.tensor<f16[4, 1] partial[tp]>
  %y = sw.reshard %s {to = <f16[4, 1]>} : !sw.tensor<f16[4, 1]>
  sw.output %y
}

// CHECK-LABEL: @split_matmul
// CHECK-NOT:   f32
sw.func @split_matmul mesh(tp = 2) (%x: !sw.tensor<f16[4, 4096@tp]>, %w: !sw.tensor<f16[4096@tp, 4]>) {
  %p = sw.matmul %x, %w : !sw.tensor<f16[4, 4] partial[tp]>
  %y = sw.reshard %p {to = <f16[4, 4]>} : !sw.tensor<f16[4, 4]>
  sw.output %y
}

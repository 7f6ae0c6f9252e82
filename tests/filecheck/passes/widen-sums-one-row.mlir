// RUN: shardwright-opt %s -p sw-widen-sums | filecheck %s

// A dimension of size 1 is split after the rounding.
// CHECK:      sw.reshard {{.*}} : !sw.tensor<f32[1, 4]>
// CHECK-NEXT: sw.cast
// CHECK-NEXT: sw.reshard {{.*}} : !sw.tensor<bf16[1@tp, 4]>
sw.func @row mesh(tp = 2) (%x: !sw.tensor<bf16[4@tp, 4]>) {
  %parts = sw.sum %x {dims = [0]} : !sw.tensor<bf16[1, 4] partial[tp]>
  %total = sw.reshard %parts {to = <bf16[1@tp, 4]>} : !sw.tensor<bf16[1@tp, 4]>
  sw.output %total
}

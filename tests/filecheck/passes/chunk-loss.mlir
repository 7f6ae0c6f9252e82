// RUN: shardwright-opt %s -p sw-partition,sw-chunk-loss{chunks=2} | filecheck %s

// Forward has both products for each half of the rows, and backward only scales.
// CHECK-NOT:     [8, 4096]
// CHECK-COUNT-4: sw.matmul
// CHECK:         sw.backward
// CHECK-NOT:     sw.matmul
// CHECK:         sw.mul
// CHECK-NOT:     sw.matmul
// CHECK:         sw.grad
sw.func @loss(%x: !sw.tensor<f32[8, 16]>, %w: !sw.tensor<f32[16, 4096]> param) {
  %logits = sw.matmul %x, %w : !sw.tensor<f32[8, 4096]>
  %chances = sw.softmax %logits {dim = 1} : !sw.tensor<f32[8, 4096]>
  %top = sw.max %logits {dims = [1]} : !sw.tensor<f32[8, 1]>
  %loss = sw.sum %top {dims = [0]} : !sw.tensor<f32[1, 1]>
  sw.output %loss
  %dloss = sw.backward %loss : !sw.tensor<f32[1, 1]>
  %dlogits = sw.mul %chances, %dloss : !sw.tensor<f32[8, 4096]>
  %x_t = sw.transpose %x {order = [1, 0]} : !sw.tensor<f32[16, 8]>
  %dw = sw.matmul %x_t, %dlogits : !sw.tensor<f32[16, 4096]>
  sw.grad %dw {of = "w"}
}

// RUN: shardwright-opt %s -p sw-shift-logits | filecheck %s

// The last position of each row is dropped before the output layer.
// CHECK:     sw.slice {{.*}} : !sw.tensor<f32[2, 7, 16]>
// CHECK:     sw.matmul {{.*}} : !sw.tensor<f32[14, 4096]>
// CHECK-NOT: sw.slice
sw.func @shifted(%x: !sw.tensor<f32[16, 16]>, %w: !sw.tensor<f32[16, 4096]> param) {
  %flat = sw.matmul %x, %w : !sw.tensor<f32[16, 4096]>
  %logits = sw.reshape %flat {shape = [2, 8, 4096]} : !sw.tensor<f32[2, 8, 4096]>
  %kept = sw.slice %logits {dim = 1, start = 0, length = 7} : !sw.tensor<f32[2, 7, 4096]>
  %top = sw.max %kept {dims = [2]} : !sw.tensor<f32[2, 7, 1]>
  sw.output %top
}

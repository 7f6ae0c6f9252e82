// Forward and backward of causal attention on one row of 1,024 positions.
sw.func @attention mesh(cp = 2) (%x: !sw.tensor<f32[1, 2, 1024, 4]>, %w: !sw.tensor<f32[4, 4]> param) {
  %q = sw.matmul %x, %w : !sw.tensor<f32[1, 2, 1024, 4]>
  %y, %sums = sw.attention %q, %q, %q {scale = 0.5, causal = true} : !sw.tensor<f32[1, 2, 1024, 4]>, !sw.tensor<f32[1, 2, 1024]>
  sw.output %y {free = true}
  %dy = sw.backward %y : !sw.tensor<f32[1, 2, 1024, 4]>
  %dq, %dk, %dv = sw.attention_backward %dy, %y, %sums, %q, %q, %q {scale = 0.5, causal = true} : !sw.tensor<f32[1, 2, 1024, 4]>, !sw.tensor<f32[1, 2, 1024, 4]>, !sw.tensor<f32[1, 2, 1024, 4]>
  %both = sw.mul %dk, %dv : !sw.tensor<f32[1, 2, 1024, 4]>
  %dx = sw.mul %dq, %both : !sw.tensor<f32[1, 2, 1024, 4]>
  sw.grad %dx {of = "x"}
}

// Forward and backward of a small MLP, which the tests of several passes share.
sw.func @mlp mesh(dp = 2, tp = 2) (
    %x: !sw.tensor<f32[n, 8]>, %up: !sw.tensor<f32[8, 32]> param, %down: !sw.tensor<f32[32, 8]> param) {
  %wide = sw.matmul %x, %up : !sw.tensor<f32[n, 32]>
  %hidden = sw.relu %wide : !sw.tensor<f32[n, 32]>
  %y = sw.matmul %hidden, %down : !sw.tensor<f32[n, 8]>
  sw.output %y
  %dy = sw.backward %y : !sw.tensor<f32[n, 8]>
  %hidden_t = sw.transpose %hidden {order = [1, 0]} : !sw.tensor<f32[32, n]>
  %ddown = sw.matmul %hidden_t, %dy : !sw.tensor<f32[32, 8]>
  %down_t = sw.transpose %down {order = [1, 0]} : !sw.tensor<f32[8, 32]>
  %dhidden = sw.matmul %dy, %down_t : !sw.tensor<f32[n, 32]>
  %dwide = sw.relu_backward %dhidden, %hidden : !sw.tensor<f32[n, 32]>
  %x_t = sw.transpose %x {order = [1, 0]} : !sw.tensor<f32[8, n]>
  %dup = sw.matmul %x_t, %dwide : !sw.tensor<f32[8, 32]>
  sw.grad %dup {of = "up"}
  sw.grad %ddown {of = "down"}
}

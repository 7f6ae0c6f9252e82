// Forward and backward of three equal layers.
sw.func @layers mesh(nodes = 2, dp = 2) (
    %x0: !sw.tensor<f32[4, 4]>,
    %w0: !sw.tensor<f32[4, 4]> param "layers.0.weight",
    %w1: !sw.tensor<f32[4, 4]> param "layers.1.weight",
    %w2: !sw.tensor<f32[4, 4]> param "layers.2.weight") {
  %x1 = sw.matmul %x0, %w0 : !sw.tensor<f32[4, 4]> loc("layers.0"("model.py":7:0))
  %x2 = sw.matmul %x1, %w1 : !sw.tensor<f32[4, 4]> loc("layers.1"("model.py":7:0))
  %x3 = sw.matmul %x2, %w2 : !sw.tensor<f32[4, 4]> loc("layers.2"("model.py":7:0))
  sw.output %x3
  %d3 = sw.backward %x3 : !sw.tensor<f32[4, 4]>
  %xt2 = sw.transpose %x2 {order = [1, 0]} : !sw.tensor<f32[4, 4]> loc("layers.2"("model.py":7:0))
  %dw2 = sw.matmul %xt2, %d3 : !sw.tensor<f32[4, 4]> loc("layers.2"("model.py":7:0))
  %wt2 = sw.transpose %w2 {order = [1, 0]} : !sw.tensor<f32[4, 4]> loc("layers.2"("model.py":7:0))
  %d2 = sw.matmul %d3, %wt2 : !sw.tensor<f32[4, 4]> loc("layers.2"("model.py":7:0))
  %xt1 = sw.transpose %x1 {order = [1, 0]} : !sw.tensor<f32[4, 4]> loc("layers.1"("model.py":7:0))
  %dw1 = sw.matmul %xt1, %d2 : !sw.tensor<f32[4, 4]> loc("layers.1"("model.py":7:0))
  %wt1 = sw.transpose %w1 {order = [1, 0]} : !sw.tensor<f32[4, 4]> loc("layers.1"("model.py":7:0))
  %d1 = sw.matmul %d2, %wt1 : !sw.tensor<f32[4, 4]> loc("layers.1"("model.py":7:0))
  %xt0 = sw.transpose %x0 {order = [1, 0]} : !sw.tensor<f32[4, 4]> loc("layers.0"("model.py":7:0))
  %dw0 = sw.matmul %xt0, %d1 : !sw.tensor<f32[4, 4]> loc("layers.0"("model.py":7:0))
  %wt0 = sw.transpose %w0 {order = [1, 0]} : !sw.tensor<f32[4, 4]> loc("layers.0"("model.py":7:0))
  %d0 = sw.matmul %d1, %wt0 : !sw.tensor<f32[4, 4]> loc("layers.0"("model.py":7:0))
  sw.grad %dw0 {of = "layers.0.weight"}
  sw.grad %dw1 {of = "layers.1.weight"}
  sw.grad %dw2 {of = "layers.2.weight"}
}

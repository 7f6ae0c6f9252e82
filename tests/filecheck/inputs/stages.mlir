// Two layers and a loss, on four rows.
sw.func @stages mesh(pp = 2) (
    %x: !sw.tensor<f32[4, 8]>,
    %first: !sw.tensor<f32[8, 8]> param,
    %second: !sw.tensor<f32[8, 8]> param) {
  %hidden = sw.matmul %x, %first : !sw.tensor<f32[4, 8]>
  %y = sw.matmul %hidden, %second : !sw.tensor<f32[4, 8]>
  %loss = sw.sum %y {dims = [0, 1]} : !sw.tensor<f32[1, 1]>
  %scalar = sw.reshape %loss {shape = []} : !sw.tensor<f32[]>
  sw.output %scalar
  %dloss = sw.backward %scalar : !sw.tensor<f32[]>
  %dy = sw.broadcast %dloss {type = <f32[4, 8]>} : !sw.tensor<f32[4, 8]>
  %hidden_t = sw.transpose %hidden {order = [1, 0]} : !sw.tensor<f32[8, 4]>
  %dsecond = sw.matmul %hidden_t, %dy : !sw.tensor<f32[8, 8]>
  sw.grad %dsecond {of = "second"}
  %second_t = sw.transpose %second {order = [1, 0]} : !sw.tensor<f32[8, 8]>
  %dhidden = sw.matmul %dy, %second_t : !sw.tensor<f32[4, 8]>
  %x_t = sw.transpose %x {order = [1, 0]} : !sw.tensor<f32[8, 4]>
  %dfirst = sw.matmul %x_t, %dhidden : !sw.tensor<f32[8, 8]>
  sw.grad %dfirst {of = "first"}
}

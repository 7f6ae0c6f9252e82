// RUN: shardwright-opt %s -p 'sw-auto{batch=global}' | filecheck %s --check-prefix=ROOMY
// RUN: shardwright-opt %s -p 'sw-auto{data=x}' | filecheck %s --check-prefix=DATA
// RUN: shardwright-opt %s -p 'sw-auto{data=x memory=3500000000}' | filecheck %s --check-prefix=TIGHT
// RUN: not shardwright-opt %s -p 'sw-auto{memory=1000}' 2>&1 | filecheck %s --check-prefix=NONE

// The weights outweigh the activations, so they stay split and one result is summed.
// ROOMY:      %up: !sw.tensor<f32[8192, 32768@x]>
// ROOMY-NEXT: %down: !sw.tensor<f32[32768@x, 8192]>
// ROOMY:      sw.matmul {{.*}} partial[x]

// Where ranks pass their own batches, the weights are replicated while there is room.
// DATA:  role = "data", local = true
// TIGHT: role = "fsdp", local = true
// TIGHT: %up: !sw.tensor<f32[8192@x, 32768]>

// NONE:      no plan fits in 1000 B a rank. The smallest peak that can be reached is
// NONE-NEXT: It consists of parameters 256.0 MiB, gradients 256.0 MiB, optimizer state 512.0 MiB
sw.func @mlp mesh(x = 8) (
    %x: !sw.tensor<f32[256, 8192]>,
    %up: !sw.tensor<f32[8192, 32768]> param,
    %down: !sw.tensor<f32[32768, 8192]> param) {
  %hidden = sw.matmul %x, %up : !sw.tensor<f32[256, 32768]>
  %y = sw.matmul %hidden, %down : !sw.tensor<f32[256, 8192]>
  sw.output %y
  %dy = sw.backward %y : !sw.tensor<f32[256, 8192]>
  %hidden_t = sw.transpose %hidden {order = [1, 0]} : !sw.tensor<f32[32768, 256]>
  %ddown = sw.matmul %hidden_t, %dy : !sw.tensor<f32[32768, 8192]>
  %down_t = sw.transpose %down {order = [1, 0]} : !sw.tensor<f32[8192, 32768]>
  %dhidden = sw.matmul %dy, %down_t : !sw.tensor<f32[256, 32768]>
  %x_t = sw.transpose %x {order = [1, 0]} : !sw.tensor<f32[8192, 256]>
  %dup = sw.matmul %x_t, %dhidden : !sw.tensor<f32[8192, 32768]>
  sw.grad %dup {of = "up"}
  sw.grad %ddown {of = "down"}
}

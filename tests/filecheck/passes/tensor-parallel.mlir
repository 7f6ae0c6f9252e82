// RUN: shardwright-opt %s -p sw-tensor-parallel{axis=tp} | filecheck %s

// Every later value has its true type, in a graph with no backward too.
// CHECK-LABEL: @mlp
// CHECK:       %up: !sw.tensor<f32[8, 32@tp]>
// CHECK-NEXT:  %down: !sw.tensor<f32[32@tp, 8]>
// CHECK:       sw.relu {{.*}}f32[n, 32@tp]
// CHECK-NEXT:  sw.matmul {{.*}}f32[n, 8] partial[tp]
// CHECK-NEXT:  sw.reshard
sw.func @mlp mesh(tp = 2) (
    %x: !sw.tensor<f32[n, 8]>, %up: !sw.tensor<f32[8, 32]> param, %down: !sw.tensor<f32[32, 8]> param) {
  %wide = sw.matmul %x, %up : !sw.tensor<f32[n, 32]>
  %hidden = sw.relu %wide : !sw.tensor<f32[n, 32]>
  %y = sw.matmul %hidden, %down : !sw.tensor<f32[n, 8]>
  sw.output %y
}

// A fused projection is split within each of its parts.
// CHECK-LABEL: @gated
// CHECK:       %both: !sw.tensor<f32[8, (2, 16@tp)]>
// CHECK-NOT:   sw.reshard
// CHECK:       sw.matmul {{.*}} partial[tp]
sw.func @gated mesh(tp = 2) (%x: !sw.tensor<f32[4, 8]>, %both: !sw.tensor<f32[8, 32]> param, %down: !sw.tensor<f32[16, 8]> param) {
  %wide = sw.matmul %x, %both : !sw.tensor<f32[4, 32]>
  %gate, %up = sw.split %wide {dim = 1, sizes = [16, 16]} : !sw.tensor<f32[4, 16]>, !sw.tensor<f32[4, 16]>
  %hidden = sw.mul %gate, %up : !sw.tensor<f32[4, 16]>
  %y = sw.matmul %hidden, %down : !sw.tensor<f32[4, 8]>
  sw.output %y
}

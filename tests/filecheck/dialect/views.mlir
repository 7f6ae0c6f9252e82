// RUN: shardwright-opt %s -p sw-lower{fuse=false} | filecheck %s

// Factored dimensions let a view keep its split, so none of this communicates.
// CHECK-NOT: sw.all_
// CHECK-NOT: sw.shard

sw.func @fused_qkv_with_uneven_heads mesh(tp = 2) (%qkv: !sw.tensor<f32[n, (3, 9@tp, 4)]>) {
  %q, %k, %v = sw.split %qkv {dim = 1, sizes = [36, 36, 36]}
      : !sw.tensor<f32[n, (9@tp, 4)]>, !sw.tensor<f32[n, (9@tp, 4)]>, !sw.tensor<f32[n, (9@tp, 4)]>
  %heads = sw.reshape %k {shape = [n, 9, 4]} : !sw.tensor<f32[n, 9@tp, 4]>
  sw.output %heads
}

sw.func @batch_times_sequence mesh(dp = 2, tp = 2) (%x: !sw.tensor<f32[4@dp, 7@tp, 8]>) {
  %rows = sw.reshape %x {shape = [28, 8]} : !sw.tensor<f32[28@dp then (2, 7@tp), 8]>
  %same = sw.tanh %rows : !sw.tensor<f32[28@dp then (2, 7@tp), 8]>
  %back = sw.reshape %same {shape = [4, 7, 8]} : !sw.tensor<f32[4@dp, 7@tp, 8]>
  sw.output %back
}

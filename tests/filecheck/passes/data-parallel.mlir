// RUN: shardwright-opt %S/../inputs/mlp.mlir -p sw-data-parallel{axis=dp} | filecheck %s
// RUN: shardwright-opt %S/../inputs/mlp.mlir -p 'sw-data-parallel{axis=dp batch=global}' | filecheck %s --check-prefix=GLOBAL

// With local batches, what comes from the batch varies, and gradients are averaged.
// CHECK:      %x: !sw.tensor<f32[n, 8] varying[dp]>
// CHECK-NEXT: %up: !sw.tensor<f32[8, 32]>
// CHECK:      sw.relu {{.*}}f32[n, 32] varying[dp]
// CHECK:      %[[MEAN:.*]] = sw.average {{.*}}f32[8, 32] partial_avg[dp]
// CHECK-NEXT: sw.reshard %[[MEAN]] {to = <f32[8, 32]>}

// With a global batch, each rank takes its rows, and gradients are sums.
// GLOBAL: sw.reshard %x {to = <f32[n@dp, 8]>}
// GLOBAL: sw.relu {{.*}}f32[n@dp, 32]
// GLOBAL: sw.matmul {{.*}}f32[32, 8] partial[dp]

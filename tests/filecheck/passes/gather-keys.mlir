// RUN: shardwright-opt %S/../inputs/attention.mlir -p 'sw-context-parallel{axis=cp by_heads=false}',sw-gather-keys{rounds=2},sw-decompose-reshards | filecheck %s

// Half of the keys travel at a time, and backward gathers them again.
// CHECK-COUNT-4: sw.all_gather {{.*}} : !sw.tensor<f32[1, 2, 512, 4]>
// CHECK-COUNT-2: sw.attention
// CHECK:         sw.backward
// CHECK-COUNT-4: sw.all_gather {{.*}} : !sw.tensor<f32[1, 2, 512, 4]>
// CHECK:         sw.attention_backward
// CHECK-COUNT-2: sw.reduce_scatter
// CHECK:         sw.attention_backward

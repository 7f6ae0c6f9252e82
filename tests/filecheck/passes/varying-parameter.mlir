// RUN: shardwright-opt %s -p 'sw-fsdp{axis=dp batch=global}' --verify-diagnostics | filecheck %s

// CHECK: sw-fsdp cannot train 'w', which varies along 'dp'
sw.func @f mesh(dp = 2) (%w: !sw.tensor<f32[4] varying[dp]> shared) {
  sw.output %w
}

// RUN: shardwright-opt %S/../inputs/experts.mlir -p sw-recover-routing,sw-expert-parallel{axis=ep} | filecheck %s

// Each rank has its own tokens, and two whole experts.
// CHECK:      role = "expert"
// CHECK:      %x: !sw.tensor<f32[6, 8] varying[ep]>
// CHECK-NEXT: %experts: !sw.tensor<f32[4@ep, 8, 8]>

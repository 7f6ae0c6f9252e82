// RUN: shardwright-opt %S/../inputs/mlp.mlir -p 'sw-lay-out{axis=tp role=tensor layouts="up[_@tp]","down[]"}' | filecheck %s
// RUN: shardwright-opt %S/../inputs/mlp.mlir -p sw-lay-out{axis=tp} | filecheck %s --check-prefix=FREE
// RUN: shardwright-opt %S/../inputs/mlp.mlir -p 'sw-lay-out{axis=tp price=1}' | filecheck %s --check-prefix=DEAR
// RUN: not shardwright-opt %S/../inputs/mlp.mlir -p 'sw-lay-out{axis=tp layouts="up(0)"}' 2>&1 | filecheck %s --check-prefix=WRONG

// Settled layouts stand, although others would send less.
// CHECK:      %up: !sw.tensor<f32[8@tp, 32]>
// CHECK-NEXT: %down: !sw.tensor<f32[32, 8]>

// So small a step is fastest unsplit, until memory has a price.
// FREE-NOT: @tp
// DEAR:     %up: !sw.tensor<f32[{{.*}}@tp

// WRONG: cannot read the layout 'up(0)'

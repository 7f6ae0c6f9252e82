// RUN: shardwright-opt %S/../inputs/mlp.mlir -p sw-fsdp{axis=dp},sw-lower | filecheck %s
// RUN: shardwright-opt %S/../inputs/mlp.mlir -p 'sw-fsdp{axis=dp},sw-lower{fuse=false reduce=bf16}' | filecheck %s --check-prefix=OPTIONS
// RUN: not shardwright-opt %S/../inputs/mlp.mlir -p sw-fsdp{axis=dp},sw-lower{memory=1000} 2>&1 | filecheck %s --check-prefix=TIGHT

// It partitions, merges and schedules the collectives, and makes kernels.
// CHECK: partitioned = true
// CHECK: sw.all_gather %up, %down {{.*}} start = true
// CHECK: sw.kernel

// OPTIONS-NOT: sw.kernel
// OPTIONS:     sw.reduce_scatter {{.*}} to = [<bf16[

// TIGHT: even with recomputation, and the budget is 1000 B

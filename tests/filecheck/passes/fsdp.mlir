// RUN: shardwright-opt %S/../inputs/mlp.mlir -p sw-fsdp{axis=dp},sw-decompose-reshards | filecheck %s
// RUN: shardwright-opt %S/../inputs/mlp.mlir -p sw-fsdp{axis=dp},sw-tensor-parallel{axis=tp} | filecheck %s --check-prefix=BOTH
// RUN: shardwright-opt %S/../inputs/mlp.mlir -p sw-tensor-parallel{axis=tp},sw-fsdp{axis=dp} | filecheck %s --check-prefix=BOTH
// RUN: not shardwright-opt %S/../inputs/mlp.mlir -p sw-fsdp{axis=data} 2>&1 | filecheck %s --check-prefix=WRONG

// CHECK:      %up: !sw.tensor<f32[8@dp, 32]>
// CHECK:      %[[UP:.*]] = sw.all_gather %up
// CHECK-NEXT: sw.matmul %x, %[[UP]]
// CHECK:      %[[GRAD:.*]] = sw.reduce_scatter {{.*}}f32[8@dp, 32]
// CHECK-NEXT: sw.grad %[[GRAD]] {of = "up"}

// FSDP cuts the rows that tensor parallelism leaves, in whichever order the passes run.
// BOTH:      %up: !sw.tensor<f32[8@dp, 32@tp]>
// BOTH-NEXT: %down: !sw.tensor<f32[32@(tp, dp), 8]>

// WRONG:      has no axis 'data'
// WRONG-NEXT: Use one of 'dp', 'tp'

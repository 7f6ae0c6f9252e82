// RUN: shardwright-opt %S/../inputs/attention.mlir -p sw-context-parallel{axis=cp} | filecheck %s
// RUN: shardwright-opt %S/../inputs/attention.mlir -p 'sw-context-parallel{axis=cp by_heads=false}' | filecheck %s --check-prefix=QUERIES

// Each rank has a head, and the vendor's causal mask stays.
// CHECK: sw.attention {{.*}}causal = true} : !sw.tensor<f32[1, 2@cp, 1024, 4]>

// Each rank has a piece of eight stretches of the queries, and a part of the keys' gradients.
// QUERIES: sw.attention {{.*}}formula = ["le", 0, 1]} : !sw.tensor<f32[1, 2, (8, 128@cp), 4]>
// QUERIES: sw.attention_backward {{.*}} partial[cp]

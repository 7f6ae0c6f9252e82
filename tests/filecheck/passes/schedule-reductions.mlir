// RUN: shardwright-opt %S/../inputs/layers.mlir -p sw-data-parallel{axis=dp},sw-partition,sw-bucket{bucket_bytes=0},sw-schedule | filecheck %s
// RUN: shardwright-opt %S/../inputs/layers.mlir -p sw-data-parallel{axis=dp},sw-partition,sw-bucket{bucket_bytes=0},sw-schedule{reductions=2} | filecheck %s --check-prefix=TWO
// RUN: shardwright-opt %S/../inputs/layers.mlir -p sw-data-parallel{axis=nodes},sw-fsdp{axis=dp},sw-partition,sw-bucket{bucket_bytes=0},sw-schedule | filecheck %s --check-prefix=HYBRID

// One bucket of gradients travels at a time.
// CHECK: %[[FIRST:.*]] = sw.all_reduce
// CHECK-NOT: sw.all_reduce
// CHECK: sw.wait %[[FIRST]]

// TWO:     %[[FIRST:.*]] = sw.all_reduce
// TWO-NOT: sw.wait
// TWO:     sw.all_reduce
// TWO-NOT: sw.all_reduce
// TWO:     sw.wait %[[FIRST]]

// The all-reduce between nodes holds only a shard, so nothing waits for it until backward ends.
// HYBRID:     %[[FIRST:.*]] = sw.all_reduce {{.*}} of = ["layers.2.weight"]
// HYBRID:     sw.all_reduce {{.*}} of = ["layers.0.weight"]
// HYBRID-NOT: sw.matmul
// HYBRID:     sw.wait %[[FIRST]]

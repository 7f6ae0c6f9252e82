// RUN: shardwright-opt %S/../inputs/mlp.mlir -p sw-fsdp{axis=dp},sw-partition,sw-bucket | filecheck %s
// RUN: shardwright-opt %S/../inputs/mlp.mlir -p sw-fsdp{axis=dp},sw-partition,sw-regather{keep_bytes=0},sw-bucket{bucket_bytes=1024} | filecheck %s --check-prefix=SMALL
// RUN: shardwright-opt %S/../inputs/layers.mlir -p sw-data-parallel{axis=dp},sw-partition,'sw-bucket{bucket_bytes=64 late_bytes=64}' | filecheck %s --check-prefix=LATE

// CHECK:     sw.all_gather %up, %down
// CHECK-NOT: sw.all_gather
// CHECK:     sw.reduce_scatter %{{[0-9]+}}, %{{[0-9]+}} {

// Each weight fills a bucket, and backward gathers again only the one that it reads.
// SMALL:     sw.all_gather %up {
// SMALL:     sw.all_gather %down {
// SMALL:     sw.backward
// SMALL:     sw.reduce_scatter
// SMALL:     sw.all_gather %down {
// SMALL-NOT: sw.all_gather
// SMALL:     sw.reduce_scatter

// The second layer's gradient is computed only once the first's is on its way.
// LATE:     sw.all_reduce {{.*}} of = ["layers.2.weight"]
// LATE:     sw.all_reduce {{.*}} of = ["layers.0.weight"]
// LATE:     sw.matmul
// LATE:     sw.all_reduce {{.*}} of = ["layers.1.weight"]

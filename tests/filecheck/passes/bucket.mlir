// RUN: shardwright-opt %S/../inputs/mlp.mlir -p sw-fsdp{axis=dp},sw-partition,sw-bucket | filecheck %s
// RUN: shardwright-opt %S/../inputs/mlp.mlir -p sw-fsdp{axis=dp},sw-partition,sw-regather{keep_bytes=0},sw-bucket{bucket_bytes=1024} | filecheck %s --check-prefix=SMALL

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

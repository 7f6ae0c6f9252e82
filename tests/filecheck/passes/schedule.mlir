// RUN: shardwright-opt %S/../inputs/mlp.mlir -p sw-fsdp{axis=dp},sw-partition,sw-bucket{bucket_bytes=0},sw-schedule | filecheck %s

// The next weight is on its way while this one is used.
// CHECK:      %[[UP:.*]] = sw.all_gather %up {{.*}} start = true
// CHECK-NEXT: sw.wait %[[UP]]
// CHECK-NEXT: %[[DOWN:.*]] = sw.all_gather %down
// CHECK-NEXT: sw.matmul
// CHECK-NEXT: sw.relu
// CHECK-NEXT: sw.wait %[[DOWN]]

// A gradient travels while the next is computed.
// CHECK:      %[[FIRST:.*]] = sw.reduce_scatter
// CHECK:      sw.relu_backward
// CHECK:      sw.wait %[[FIRST]]

// RUN: shardwright-opt %S/../inputs/mlp.mlir -p sw-fsdp{axis=dp},sw-partition,sw-regather | filecheck %s --check-prefix=KEPT
// RUN: shardwright-opt %S/../inputs/mlp.mlir -p sw-fsdp{axis=dp},sw-partition,sw-regather{keep_bytes=0} | filecheck %s

// KEPT:     sw.backward
// KEPT-NOT: sw.all_gather

// Backward gathers the one weight that it reads, just before it does.
// CHECK:      sw.backward
// CHECK-NOT:  sw.all_gather %up
// CHECK:      %[[DOWN:.*]] = sw.all_gather %down {{.*}} purpose = "parameter", of = ["down"]
// CHECK-NEXT: sw.transpose %[[DOWN]]
// CHECK-NOT:  sw.all_gather

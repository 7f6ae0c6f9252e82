// RUN: shardwright-opt %S/../inputs/layers.mlir -p sw-roll{least=3},sw-fsdp{axis=dp},sw-partition,sw-unroll | filecheck %s

// Each turn gathers its own weight and delivers its own gradient.
// CHECK-NOT: sw.loop_begin
// CHECK:     sw.all_gather %w0 {{.*}} of = ["layers.0.weight"]
// CHECK:     sw.all_gather %w1 {{.*}} of = ["layers.1.weight"]
// CHECK:     sw.all_gather %w2 {{.*}} of = ["layers.2.weight"]
// CHECK:     sw.backward
// CHECK-DAG: sw.reduce_scatter {{.*}} of = ["layers.2.weight"]
// CHECK-DAG: sw.reduce_scatter {{.*}} of = ["layers.1.weight"]
// CHECK-DAG: sw.reduce_scatter {{.*}} of = ["layers.0.weight"]

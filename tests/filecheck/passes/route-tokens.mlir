// RUN: shardwright-opt %S/../inputs/experts.mlir -p sw-recover-routing,sw-expert-parallel{axis=ep},sw-partition > %t
// RUN: shardwright-opt %t -p sw-route-tokens{tokens=packed} | filecheck %s
// RUN: shardwright-opt %t -p sw-route-tokens{tokens=all} | filecheck %s --check-prefix=ALL
// RUN: shardwright-opt %t -p sw-route-tokens{tokens=stay} | filecheck %s --check-prefix=STAY

// Tokens travel, and neither the experts nor their gradients do. Only forward reads the counts.
// CHECK-NOT:  sw.all_gather
// CHECK:      sw.read_route
// CHECK-NEXT: sw.pack_tokens
// CHECK:      sw.send_tokens
// CHECK:      sw.grouped_matmul %{{.*}}, %experts,
// CHECK:      sw.return_tokens
// CHECK:      sw.backward
// CHECK-NOT:  sw.read_route
// CHECK:      sw.send_tokens
// CHECK-NOT:  sw.reduce_scatter
// CHECK:      sw.experts_gradient

// ALL-NOT:    sw.pack_tokens
// ALL:        sw.send_tokens {{.*}}to_all = true

// STAY:       sw.all_gather %experts
// STAY-NOT:   sw.send_tokens
// STAY:       sw.grouped_matmul
// STAY:       sw.reduce_scatter

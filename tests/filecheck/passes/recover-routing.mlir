// RUN: shardwright-opt %S/../inputs/experts.mlir -p sw-recover-routing | filecheck %s

// The sort and the counts are gone, and each product is told its rows' experts.
// CHECK-LABEL: @mixture
// CHECK-NOT:   sw.opaque
// CHECK:       sw.expert_matmul %[[PAIRS:.*]], %experts, %choices
// CHECK-NOT:   sw.opaque
// CHECK:       sw.expert_matmul_grad %[[PAIRS]], %{{.*}}, %choices {experts = 4}

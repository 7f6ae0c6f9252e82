// RUN: shardwright-opt %S/../inputs/stages.mlir -p 'sw-pipeline-parallel{axis=pp microbatches=2 schedule="1f1b"},sw-decompose-reshards,sw-partition,sw-cut-stages' | filecheck %s

// An activation goes forward, and its gradient comes back. With one loss, both happen in the call.
// CHECK:      assumes = "any"
// CHECK:      sw.task {work = "forward", stage = 0}
// CHECK:      sw.send %{{.*}} {channel = 0}
// CHECK-NEXT: sw.task {work = "forward", stage = 1}
// CHECK-NEXT: sw.receive {channel = 0
// CHECK:      sw.task {work = "backward", stage = 1}
// CHECK:      sw.send %{{.*}} {channel = 1}
// CHECK-NEXT: sw.task {work = "backward", stage = 0}
// CHECK-NEXT: sw.receive {channel = 1
// CHECK:      %[[SUM:.*]] = sw.join_microbatches

// Backward only scales what the call has summed, and sends nothing.
// CHECK:      %[[SCALE:.*]] = sw.backward
// CHECK-NOT:  sw.send
// CHECK:      %[[GRADIENT:.*]] = sw.mul %[[SUM]], %[[SCALE]]
// CHECK-NEXT: sw.grad %[[GRADIENT]] {of = "first"}

// Under GPipe, backward runs in backward.
// RUN: shardwright-opt %S/../inputs/stages.mlir -p 'sw-pipeline-parallel{axis=pp microbatches=2 schedule=gpipe},sw-lower{fuse=false}' | filecheck %s --check-prefix=GPIPE
// GPIPE-NOT: work = "backward"
// GPIPE:     sw.backward
// GPIPE:     sw.task {work = "backward", stage = 1}

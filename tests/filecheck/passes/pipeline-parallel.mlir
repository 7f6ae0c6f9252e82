// RUN: shardwright-opt %S/../inputs/stages.mlir -p 'sw-pipeline-parallel{axis=pp microbatches=2 schedule="1f1b"}' | filecheck %s

// Each parameter gets a stage, and the micro-batches are one more axis.
// CHECK:      mesh(pp = 2, _microbatch = 2)
// CHECK-SAME: schedule = "1f1b", stages = [{rank = 0}, {rank = 1, first = "second"}]
// CHECK:      param "first" {home = 0}
// CHECK-NEXT: param "second" {home = 1}
// CHECK:      sw.matmul {{.*}} : !sw.tensor<f32[4@_microbatch, 8]>

// The loss couples them, which its type shows.
// CHECK:      sw.sum {{.*}} partial[_microbatch]>
// CHECK-NEXT: sw.reshard {{.*}} {to = <f32[1, 1]>}

// RUN: shardwright-opt %S/../inputs/stages.mlir -p 'sw-pipeline-parallel{axis=pp microbatches=2 schedule="zero-bubble"}' | filecheck %s --check-prefix=V
// V: stages = [{rank = 0}, {rank = 1{{.*}}}, {rank = 1{{.*}}}, {rank = 0{{.*}}}]

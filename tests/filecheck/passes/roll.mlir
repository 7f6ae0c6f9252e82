// RUN: shardwright-opt %S/../inputs/layers.mlir -p sw-roll{least=3} | filecheck %s
// RUN: shardwright-opt %S/../inputs/layers.mlir -p sw-roll | filecheck %s --check-prefix=FEW

// Forward and backward each keep the first layer's ops.
// CHECK:      loops = {{.*}}"layers.0"{{.*}}"layers.1"{{.*}}"layers.2"
// CHECK:      %[[X:.*]] = sw.loop_begin
// CHECK-NEXT: %[[Y:.*]] = sw.matmul %[[X]], %w0
// CHECK-NEXT: sw.loop_end %[[Y]]
// CHECK:      sw.backward
// CHECK-NEXT: sw.loop_begin
// CHECK:      sw.loop_end
// CHECK:      sw.grad {{.*}} {of = "layers.0.weight"}
// CHECK-NOT:  sw.grad

// FEW-NOT: sw.loop_begin

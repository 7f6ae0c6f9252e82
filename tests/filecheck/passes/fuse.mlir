// RUN: shardwright-opt %s -p sw-fuse | filecheck %s
// RUN: shardwright-opt %s -p sw-fuse | shardwright-opt -p sw-fuse | filecheck %s

// A chain fuses through a slice and a transpose, and the matmul stays outside.
// CHECK-LABEL: @through_views
// CHECK:       %[[PRODUCT:.*]] = sw.matmul
// CHECK-NEXT:  %[[OUT:.*]] = sw.kernel %[[PRODUCT]], %bias
// CHECK-NEXT:    sw.exp
// CHECK-NEXT:    sw.slice
// CHECK-NEXT:    sw.transpose
// CHECK-NEXT:    sw.add
// CHECK-NEXT:    sw.yield
// CHECK-NEXT:  }
// CHECK-NEXT:  sw.output %[[OUT]]
sw.func @through_views mesh() (%x: !sw.tensor<f32[64, 64]>, %bias: !sw.tensor<f32[64]>) {
  %y = sw.matmul %x, %x : !sw.tensor<f32[64, 64]>
  %exp = sw.exp %y : !sw.tensor<f32[64, 64]>
  %half = sw.slice %exp {dim = 1, start = 32, length = 32} : !sw.tensor<f32[64, 32]>
  %turned = sw.transpose %half {order = [1, 0]} : !sw.tensor<f32[32, 64]>
  %sum = sw.add %turned, %bias : !sw.tensor<f32[32, 64]>
  sw.output %sum
}

// A reduction takes in its prologue and its epilogue, with a result for each.
// CHECK-LABEL: @norm
// CHECK:       sw.kernel %x, %residual {space = [n, 512], roles = ["element", "element"]
// CHECK-NOT:   sw.kernel
sw.func @norm mesh() (%x: !sw.tensor<f32[n, 512]>, %residual: !sw.tensor<f32[n, 512]>) {
  %total = sw.add %x, %residual : !sw.tensor<f32[n, 512]>
  %squares = sw.mul %total, %total : !sw.tensor<f32[n, 512]>
  %sum = sw.sum %squares {dims = [1]} : !sw.tensor<f32[n, 1]>
  %scale = sw.rsqrt %sum : !sw.tensor<f32[n, 1]>
  %y = sw.mul %total, %scale : !sw.tensor<f32[n, 512]>
  sw.output %total
  sw.output %y {slot = 1}
}

// Siblings read their input once.
// CHECK-LABEL: @siblings
// CHECK:       %{{.*}}, %{{.*}} = sw.kernel %x
// CHECK-NOT:   sw.kernel
sw.func @siblings mesh() (%x: !sw.tensor<f32[4096]>) {
  %sin = sw.sin %x : !sw.tensor<f32[4096]>
  %cos = sw.cos %x : !sw.tensor<f32[4096]>
  sw.output %sin
  sw.output %cos {slot = 1}
}

// The same siblings stay apart if a collective starts between them.
// CHECK-LABEL: @collective_between_siblings
// CHECK-NOT:   sw.cos
// CHECK:       sw.all_reduce
// CHECK-NEXT:  sw.kernel %x
// CHECK-NEXT:    sw.cos
sw.func @collective_between_siblings mesh(tp = 2) (%x: !sw.tensor<f32[4096]>, %terms: !sw.tensor<f32[4096] partial[tp]>) {
  %sin = sw.sin %x : !sw.tensor<f32[4096]>
  sw.output %sin
  %sum = sw.reshard %terms {to = <f32[4096]>} : !sw.tensor<f32[4096]>
  %cos = sw.cos %x : !sw.tensor<f32[4096]>
  sw.output %cos {slot = 1}
  sw.output %sum {slot = 2}
}

// Backward computes a cheap value again, so forward does not save it.
// CHECK-LABEL: @recomputed
// CHECK:       {{^ *%[a-z0-9]+}} = sw.kernel %gate, %up
// CHECK:       %[[GRAD:.*]] = sw.backward
// CHECK-NEXT:  sw.kernel %gate, %[[GRAD]]
// CHECK-NEXT:    sw.silu
sw.func @recomputed mesh() (%gate: !sw.tensor<f32[4096]>, %up: !sw.tensor<f32[4096]> param) {
  %active = sw.silu %gate : !sw.tensor<f32[4096]>
  %y = sw.mul %active, %up : !sw.tensor<f32[4096]>
  sw.output %y
  %dy = sw.backward %y : !sw.tensor<f32[4096]>
  %dup = sw.mul %active, %dy : !sw.tensor<f32[4096]>
  sw.grad %dup {of = "up"}
}

// The producer writes a message with the scattered dimension outermost.
// CHECK-LABEL: @packed_by_its_producer
// CHECK:       sw.kernel
// CHECK-NEXT:    sw.add
// CHECK-NEXT:    sw.transpose
// CHECK:       } : !sw.tensor<f32[64, 8]
// CHECK-NOT:   sw.kernel
// CHECK:       sw.reduce_scatter {{.*}} : !sw.tensor<f32[32, 8]
sw.func @packed_by_its_producer mesh(tp = 2) (%x: !sw.tensor<f32[8, 64] partial[tp]>, %y: !sw.tensor<f32[8, 64] partial[tp]>) {
  %sum = sw.add %x, %y : !sw.tensor<f32[8, 64] partial[tp]>
  %split = sw.reshard %sum {to = <f32[8, 64@tp]>} : !sw.tensor<f32[8, 64@tp]>
  sw.output %split
}

// RUN: shardwright-opt %s -p sw-recompute | filecheck %s --check-prefix=LIGHT
// RUN: shardwright-opt %s -p sw-recompute{layers=1} | filecheck %s --check-prefix=LAYER
// RUN: not shardwright-opt %s -p sw-recompute{group=0} 2>&1 | filecheck %s --check-prefix=WRONG

// What a light op makes from a saved value is made again, and no matmul is.
// LIGHT:      %[[WIDE:.*]] = sw.matmul %x, %w
// LIGHT:      sw.backward
// LIGHT-NEXT: sw.silu %[[WIDE]]

// The first layer runs again from its input. The layers are the two modules that do the same work.
// LAYER:      sw.backward
// LAYER-NEXT: %[[AGAIN:.*]] = sw.matmul %x, %w
// LAYER-NEXT: sw.silu %[[AGAIN]]

// WRONG: needs a group of 1 or more
sw.func @two_layers (%x: !sw.tensor<f32[4, 4]>, %w: !sw.tensor<f32[4, 4]> param) {
  %a = sw.matmul %x, %w : !sw.tensor<f32[4, 4]> loc("lower"("model.py":1:0))
  %b = sw.silu %a : !sw.tensor<f32[4, 4]> loc("lower"("model.py":2:0))
  %c = sw.matmul %b, %w : !sw.tensor<f32[4, 4]> loc("lower"("model.py":3:0))
  %d = sw.matmul %c, %w : !sw.tensor<f32[4, 4]> loc("upper"("model.py":1:0))
  %y = sw.matmul %d, %w : !sw.tensor<f32[4, 4]> loc("upper"("model.py":3:0))
  sw.output %y
  %dy = sw.backward %y : !sw.tensor<f32[4, 4]>
  %db = sw.mul %dy, %b : !sw.tensor<f32[4, 4]>
  %da = sw.silu_backward %db, %a : !sw.tensor<f32[4, 4]>
  sw.grad %da {of = "w"}
}

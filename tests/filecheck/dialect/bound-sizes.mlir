// RUN: shardwright-opt %s -p sw-propagate,sw-lower{fuse=false} | filecheck %s
// RUN: shardwright-opt %s -p sw-propagate,sw-lower{fuse=false} -t python | filecheck %s --check-prefix=HOST
// RUN: shardwright-opt %s -p sw-propagate,sw-lower | filecheck %s --check-prefix=FUSED

// A count that is a pending sum is finished before it is bound, so that all ranks have one size.
// CHECK-LABEL: @counted
// CHECK:       sw.all_reduce
// CHECK:       sw.wait
// CHECK:       sw.bind_size {{.*}} {symbol = "u0"}
// CHECK:       sw.iota {type = <i64[u0]>}

// Sizes that follow from it are computed after it, and backward gets it with the saved tensors.
// HOST-LABEL:  def forward(rt, sizes, args):
// HOST:        checks.add(
// HOST:        u0 = {{.*}}.item()
// HOST:        = 2*u0
// HOST:        checks.require()
// HOST-NEXT:   return {{.*}} [torch.tensor([u0], device='cpu')]
// HOST-LABEL:  def backward(rt, sizes, saved, grads):
// HOST:        u0, = saved.pop().tolist()

// A kernel that reads no tensor still waits for its size.
// FUSED-NOT:   u0]
// FUSED:       sw.bind_size
// FUSED:       sw.kernel
sw.func @counted mesh(tp = 2) {sizes = [["u0", 6]]} (%counts: !sw.tensor<i64[4@tp]>, %w: !sw.tensor<f32[]> param, %ok: !sw.tensor<bool[]>) {
  sw.check %ok {label = "ok"}
  %terms = sw.sum %counts {dims = [0]} : !sw.tensor<i64[1] partial[tp]>
  %total = sw.reshard %terms {to = <i64[1]>} : !sw.tensor<i64[1]>
  %count = sw.reshape %total {shape = []} : !sw.tensor<i64[]>
  sw.bind_size %count {symbol = "u0"}
  %steps = sw.iota {type = <i64[u0]>} : !sw.tensor<i64[u0]>
  %floats = sw.cast %steps {dtype = "f32"} : !sw.tensor<f32[u0]>
  %twice = sw.broadcast %floats {type = <f32[2, u0]>} : !sw.tensor<f32[2, u0]>
  %flat = sw.reshape %twice {shape = [2*u0]} : !sw.tensor<f32[2*u0]>
  %y = sw.add %flat, %w : !sw.tensor<f32[2*u0]>
  sw.output %y
  %dy = sw.backward %y : !sw.tensor<f32[2*u0]>
  %sum = sw.sum %dy {dims = [0]} : !sw.tensor<f32[1]>
  %dw = sw.reshape %sum {shape = []} : !sw.tensor<f32[]>
  sw.grad %dw {of = "w"}
}

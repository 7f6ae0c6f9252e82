// RUN: shardwright-opt %s -p sw-decompose-reshards,sw-partition,sw-schedule | filecheck %s

// The gradient could wait, to hide the all-reduce over tp, and would then follow both gathers.
// A rank with another batch may lack that all-reduce, so the order along dp stays as it is.
// CHECK: sw.all_gather %b
// CHECK: sw.reduce_scatter {{.*}} of = ["a"]
// CHECK: sw.all_gather %c
// CHECK: sw.all_reduce
sw.func @order mesh(dp = 2, tp = 2) {plan = [{axis = "dp", role = "fsdp", local = true}]} (
    %x: !sw.tensor<f32[4, 4] varying[dp]>, %part: !sw.tensor<f32[4, 4] partial[tp] varying[dp]>,
    %a: !sw.tensor<f32[4@dp, 4]> param, %b: !sw.tensor<f32[4@dp, 4]> param, %c: !sw.tensor<f32[4@dp, 4]> param) {
  sw.output %x
  %dy = sw.backward %x : !sw.tensor<f32[4, 4] varying[dp]>
  %own = sw.mul %x, %dy : !sw.tensor<f32[4, 4] varying[dp]>
  %mean = sw.average %own {axes = ["dp"], of = "a"} : !sw.tensor<f32[4, 4] partial_avg[dp]>
  %da = sw.reshard %mean {to = <f32[4@dp, 4]>} : !sw.tensor<f32[4@dp, 4]>
  %whole_b = sw.reshard %b {to = <f32[4, 4]>} : !sw.tensor<f32[4, 4]>
  %hidden = sw.matmul %dy, %whole_b : !sw.tensor<f32[4, 4] varying[dp]>
  %whole_c = sw.reshard %c {to = <f32[4, 4]>} : !sw.tensor<f32[4, 4]>
  %scale = sw.matmul %hidden, %whole_c : !sw.tensor<f32[4, 4] varying[dp]>
  %scaled = sw.mul %part, %scale : !sw.tensor<f32[4, 4] partial[tp] varying[dp]>
  %sum = sw.reshard %scaled {to = <f32[4, 4] varying[dp]>} : !sw.tensor<f32[4, 4] varying[dp]>
  %dx = sw.matmul %sum, %dy : !sw.tensor<f32[4, 4] varying[dp]>
  sw.grad %da {of = "a"}
  sw.grad %dx {of = "x"}
}

// RUN: shardwright-opt %s -p sw-partition,sw-schedule | filecheck %s

// A gather is not fetched ahead of the op that it reads.
// CHECK:      %[[FIRST:.*]] = sw.all_gather %w
// CHECK-NEXT: sw.wait %[[FIRST]]
// CHECK-NEXT: sw.shard
// CHECK-NEXT: sw.cast
// CHECK-NEXT: sw.all_gather
sw.func @twice mesh(dp = 2) {plan = [{axis = "dp", role = "fsdp"}]} (%w: !sw.tensor<f32[4@dp, 4]> param) {
  %whole = sw.all_gather %w {axes = ["dp"], to = [<f32[4, 4]>]} : !sw.tensor<f32[4, 4]>
  %part = sw.shard %whole {axes = ["dp"], to = [<f32[4, 4@dp]>]} : !sw.tensor<f32[4, 4@dp]>
  %narrow = sw.cast %part {dtype = "bf16"} : !sw.tensor<bf16[4, 4@dp]>
  %again = sw.all_gather %narrow {axes = ["dp"], to = [<bf16[4, 4]>]} : !sw.tensor<bf16[4, 4]>
  sw.output %again
}

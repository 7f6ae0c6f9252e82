// RUN: shardwright-opt %s -p sw-fsdp{axis=dp},sw-partition,sw-master-weights | filecheck %s
// RUN: shardwright-opt %s -p sw-fsdp{axis=dp},sw-partition,sw-master-weights{dtypes=f32} | filecheck %s
// RUN: shardwright-opt %s -p sw-fsdp{axis=dp},sw-partition,sw-master-weights{reduce=f16} | filecheck %s --check-prefix=REDUCE
// RUN: not shardwright-opt %s -p sw-master-weights 2>&1 | filecheck %s --check-prefix=EARLY

// The weight rests in f32 and is gathered as bf16. Its gradient is widened before it is summed.
// CHECK:      %w: !sw.tensor<f32[4] varying[dp]>
// CHECK:      %[[NARROW:.*]] = sw.cast %w {dtype = "bf16"}
// CHECK-NEXT: sw.all_gather %[[NARROW]]
// CHECK:      sw.reduce_scatter {{.*}} to = [<f32[8@dp]>]
// CHECK-NEXT: sw.grad

// REDUCE:      %[[SUM:.*]] = sw.reduce_scatter {{.*}} to = [<f16[8@dp]>]
// REDUCE-NEXT: sw.cast %[[SUM]] {dtype = "f32"}

// EARLY: Run it right after sw-partition
sw.func @step mesh(dp = 2) (%w: !sw.tensor<bf16[8]> param {rests_in = "f32"}) {
  %y = sw.neg %w : !sw.tensor<bf16[8]>
  sw.output %y
  %dy = sw.backward %y : !sw.tensor<bf16[8]>
  %dw = sw.neg %dy : !sw.tensor<bf16[8]>
  sw.grad %dw {of = "w"}
}

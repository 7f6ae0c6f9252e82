// RUN: shardwright-opt %s -p sw-fsdp{axis=dp},sw-partition,sw-narrow-gathers | filecheck %s

// A weight that is only used as bf16 is cast before it travels.
// CHECK-LABEL: @only_narrow
// CHECK:       %[[NARROW:.*]] = sw.cast %w {dtype = "bf16"}
// CHECK-NEXT:  %[[WHOLE:.*]] = sw.all_gather %[[NARROW]]
// CHECK-NEXT:  sw.mul %x, %[[WHOLE]]
sw.func @only_narrow mesh(dp = 2) (%x: !sw.tensor<bf16[8]>, %w: !sw.tensor<f32[8]> param) {
  %narrow = sw.cast %w {dtype = "bf16"} : !sw.tensor<bf16[8]>
  %y = sw.mul %x, %narrow : !sw.tensor<bf16[8]>
  sw.output %y
}

// CHECK-LABEL: @also_wide
// CHECK:       sw.all_gather %w {{.*}} to = [<f32[8]>]
sw.func @also_wide mesh(dp = 2) (%w: !sw.tensor<f32[8]> param) {
  %narrow = sw.cast %w {dtype = "bf16"} : !sw.tensor<bf16[8]>
  %wide = sw.neg %w : !sw.tensor<f32[8]>
  sw.output %narrow
  sw.output %wide {slot = 1}
}

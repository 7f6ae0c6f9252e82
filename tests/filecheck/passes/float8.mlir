// RUN: shardwright-opt %s -p sw-float8 | filecheck %s
// RUN: shardwright-opt %s -p 'sw-float8{weights="other.*"}' | filecheck %s --check-prefix=UNMATCHED
// RUN: shardwright-opt %s -p sw-fsdp{axis=dp},sw-float8,sw-decompose-reshards | filecheck %s --check-prefix=FSDP

// Both operands are scaled and narrowed, and the product is scaled back.
// CHECK-LABEL: @linear
// CHECK:       sw.cast {{.*}}f8e4m3[4, 16]
// CHECK:       sw.cast {{.*}}f8e4m3[16, 32]
// CHECK-NEXT:  sw.scaled_matmul {{.*}}f32[4, 32]

// UNMATCHED-NOT: f8e4m3

// All shards get one scale, and the weight travels as float8, still as that parameter's gather.
// FSDP: sw.all_reduce {{.*}}f32[1, 1]
// FSDP: sw.all_gather {{.*}}f8e4m3[16, 32]>], purpose = "parameter", of = ["w"]
sw.func @linear mesh(dp = 2) (%x: !sw.tensor<f32[4, 16]>, %w: !sw.tensor<f32[16, 32]> param) {
  %y = sw.matmul %x, %w : !sw.tensor<f32[4, 32]>
  sw.output %y
}

// The hardware needs sizes in multiples of 16.
// CHECK-LABEL: @odd_width
// CHECK-NOT:   f8e4m3
// CHECK:       sw.matmul %x, %w
sw.func @odd_width mesh(dp = 2) (%x: !sw.tensor<f32[4, 16]>, %w: !sw.tensor<f32[16, 20]> param) {
  %y = sw.matmul %x, %w : !sw.tensor<f32[4, 20]>
  sw.output %y
}

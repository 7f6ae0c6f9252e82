// RUN: shardwright-opt %s -p sw-recover-groups | filecheck %s

// Attention takes the two key heads, and not their four copies.
// CHECK-LABEL: @repeated_keys
// CHECK-NOT:   sw.broadcast
// CHECK:       %[[K:.*]] = sw.reshape %k {shape = [1, 2, 4, 8]}
// CHECK-NEXT:  sw.attention %q, %[[K]], %[[K]]
sw.func @repeated_keys (%q: !sw.tensor<f32[1, 4, 4, 8]>, %k: !sw.tensor<f32[1, 2, 1, 4, 8]>) {
  %copies = sw.broadcast %k {type = <f32[1, 2, 2, 4, 8]>} : !sw.tensor<f32[1, 2, 2, 4, 8]>
  %heads = sw.reshape %copies {shape = [1, 4, 4, 8]} : !sw.tensor<f32[1, 4, 4, 8]>
  %y, %sums = sw.attention %q, %heads, %heads {scale = 0.5} : !sw.tensor<f32[1, 4, 4, 8]>, !sw.tensor<f32[1, 4, 4]>
  sw.output %y
}

// Heads that take turns are not groups.
// CHECK-LABEL: @interleaved_keys
// CHECK:       sw.broadcast
sw.func @interleaved_keys (%q: !sw.tensor<f32[1, 4, 4, 8]>, %k: !sw.tensor<f32[1, 1, 2, 4, 8]>) {
  %copies = sw.broadcast %k {type = <f32[1, 2, 2, 4, 8]>} : !sw.tensor<f32[1, 2, 2, 4, 8]>
  %heads = sw.reshape %copies {shape = [1, 4, 4, 8]} : !sw.tensor<f32[1, 4, 4, 8]>
  %y, %sums = sw.attention %q, %heads, %heads {scale = 0.5} : !sw.tensor<f32[1, 4, 4, 8]>, !sw.tensor<f32[1, 4, 4]>
  sw.output %y
}

// RUN: shardwright-opt %s -p sw-recover-masks | filecheck %s

// Attention takes the positions and a copy of the padding, and nothing square is left.
// CHECK-LABEL: @causal_and_padded
// CHECK-NOT:   8, 8]
// CHECK:       %[[COPY:.*]] = sw.or %real, %real
// CHECK-NOT:   8, 8]
// CHECK:       sw.attention %q, %q, %q, %{{.*}}, %{{.*}}, %[[COPY]] {{.*}}formula = ["and", ["le", 0, 1], 2]
sw.func @causal_and_padded(%q: !sw.tensor<f32[2, 1, 8, 4]>, %real: !sw.tensor<bool[2, 1, 1, 8]>) {
  %at = sw.iota {type = <i64[8]>} : !sw.tensor<i64[8]>
  %rows = sw.reshape %at {shape = [8, 1]} : !sw.tensor<i64[8, 1]>
  %before = sw.le %at, %rows : !sw.tensor<bool[8, 8]>
  %seen = sw.and %before, %real : !sw.tensor<bool[2, 1, 8, 8]>
  %zero = sw.constant {type = <f32[]>, value = 0.0} : !sw.tensor<f32[]>
  %hidden = sw.constant {type = <f32[]>, value = -inf} : !sw.tensor<f32[]>
  %mask = sw.where %seen, %zero, %hidden : !sw.tensor<f32[2, 1, 8, 8]>
  %y, %sums = sw.attention %q, %q, %q, %mask {scale = 0.5} : !sw.tensor<f32[2, 1, 8, 4]>, !sw.tensor<f32[2, 1, 8]>
  sw.output %y
}

// CHECK-LABEL: @passed_in
// CHECK:       sw.attention %q, %q, %q, %mask {scale = 0.5}
sw.func @passed_in(%q: !sw.tensor<f32[2, 1, 8, 4]>, %mask: !sw.tensor<f32[2, 1, 8, 8]>) {
  %y, %sums = sw.attention %q, %q, %q, %mask {scale = 0.5} : !sw.tensor<f32[2, 1, 8, 4]>, !sw.tensor<f32[2, 1, 8]>
  sw.output %y
}

// RUN: shardwright-opt %s -p sw-recover-causal | filecheck %s

// CHECK-LABEL: @keys_up_to_the_query
// CHECK-NOT:   sw.where
// CHECK:       sw.attention %q, %q, %q {scale = 0.5, causal = true}
sw.func @keys_up_to_the_query (%q: !sw.tensor<f32[1, 2, 4, 8]>) {
  %keys = sw.iota {type = <i64[4]>} : !sw.tensor<i64[4]>
  %queries = sw.reshape %keys {shape = [4, 1]} : !sw.tensor<i64[4, 1]>
  %allowed = sw.le %keys, %queries : !sw.tensor<bool[4, 4]>
  %zero = sw.constant {type = <f32[]>, value = 0.0} : !sw.tensor<f32[]>
  %hidden = sw.constant {type = <f32[]>, value = -inf} : !sw.tensor<f32[]>
  %square = sw.where %allowed, %zero, %hidden : !sw.tensor<f32[4, 4]>
  %mask = sw.broadcast %square {type = <f32[1, 1, 4, 4]>} : !sw.tensor<f32[1, 1, 4, 4]>
  %y, %sums = sw.attention %q, %q, %q, %mask {scale = 0.5} : !sw.tensor<f32[1, 2, 4, 8]>, !sw.tensor<f32[1, 2, 4]>
  sw.output %y
}

// A mask that also hides the diagonal is not the causal one.
// CHECK-LABEL: @keys_before_the_query
// CHECK:       sw.attention %q, %q, %q, %{{.*}} {scale = 0.5}
sw.func @keys_before_the_query (%q: !sw.tensor<f32[1, 2, 4, 8]>) {
  %keys = sw.iota {type = <i64[4]>} : !sw.tensor<i64[4]>
  %queries = sw.reshape %keys {shape = [4, 1]} : !sw.tensor<i64[4, 1]>
  %allowed = sw.lt %keys, %queries : !sw.tensor<bool[4, 4]>
  %zero = sw.constant {type = <f32[]>, value = 0.0} : !sw.tensor<f32[]>
  %hidden = sw.constant {type = <f32[]>, value = -inf} : !sw.tensor<f32[]>
  %square = sw.where %allowed, %zero, %hidden : !sw.tensor<f32[4, 4]>
  %mask = sw.broadcast %square {type = <f32[1, 1, 4, 4]>} : !sw.tensor<f32[1, 1, 4, 4]>
  %y, %sums = sw.attention %q, %q, %q, %mask {scale = 0.5} : !sw.tensor<f32[1, 2, 4, 8]>, !sw.tensor<f32[1, 2, 4]>
  sw.output %y
}

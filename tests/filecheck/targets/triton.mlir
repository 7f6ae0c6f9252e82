// RUN: shardwright-opt %s -t triton | filecheck %s

// Arithmetic is in f32, and each op rounds as it does in eager. The matmul is not in a kernel.
// CHECK-LABEL: # 'gated'
// CHECK:       @kernel('flat')
// CHECK:       element_mask = element < n0
// CHECK-NEXT:  in0_value = tl.load(in0 + element, element_mask).to(tl.float32)
// CHECK-NEXT:  silu = fn.bf16(fn.silu(in0_value))
// CHECK-NEXT:  mul = fn.bf16(silu * in0_value)
// CHECK-NEXT:  tl.store(out0 + element, mul, element_mask)
// CHECK-NOT:   @kernel
sw.func @gated mesh() (%x: !sw.tensor<bf16[n, 64]>, %weight: !sw.tensor<bf16[64, 64]> param) {
  %y = sw.matmul %x, %weight : !sw.tensor<bf16[n, 64]>
  %active = sw.silu %y : !sw.tensor<bf16[n, 64]>
  %gated = sw.mul %active, %y : !sw.tensor<bf16[n, 64]>
  sw.output %gated
}

// A transposed operand is read in square tiles, through its strides.
// CHECK-LABEL: # 'transposed'
// CHECK:       @kernel('transposed', strided=(0, 1))
// CHECK:       tl.load(in0 + (column * in0__s0 + row * in0__s1), row_mask & column_mask)
sw.func @transposed mesh() (%x: !sw.tensor<f32[64, 128]>, %y: !sw.tensor<f32[128, 64]>) {
  %turned = sw.transpose %y {order = [1, 0]} : !sw.tensor<f32[64, 128]>
  %sum = sw.add %x, %turned : !sw.tensor<f32[64, 128]>
  sw.output %sum
}

// A row that fits in registers is loaded once.
// CHECK-LABEL: # 'short_rows'
// CHECK:       @kernel('rows'
// CHECK:       tl.load(
// CHECK-NOT:   tl.load(
// CHECK:       tl.store(
sw.func @short_rows mesh() (%x: !sw.tensor<f32[n, 1000]>) {
  %y = sw.softmax %x {dim = 1} : !sw.tensor<f32[n, 1000]>
  sw.output %y
}

// A longer one takes two passes, since one finds both the maximum and the sum.
// CHECK-LABEL: # 'long_rows'
// CHECK:       @kernel('looped'
// CHECK:       for start in tl.range(0, 32768, COLUMNS, num_stages=STAGES):
// CHECK:       running_max, running_sum = fn.online_softmax(
// CHECK:       for start in tl.range(0, 32768, COLUMNS, num_stages=STAGES):
// CHECK-NOT:   for start
// CHECK:       tl.store(
sw.func @long_rows mesh() (%x: !sw.tensor<f32[n, 32768]>) {
  %y = sw.softmax %x {dim = 1} : !sw.tensor<f32[n, 32768]>
  sw.output %y
}

// Long columns are shared among programs. Their sums stay in f32 until a second kernel adds them up.
// CHECK-LABEL: # 'bias_gradient'
// CHECK:       @kernel('split_columns'
// CHECK:       running_sum = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
// CHECK:       tl.store(partials0 + (split * 768 + column)
// CHECK:       @kernel('columns')
// CHECK:       fn.bf16(tl.sum(running_sum, 0, keep_dims=True))
sw.func @bias_gradient mesh() (%x: !sw.tensor<bf16[8192, 768]>) {
  %y = sw.sum %x {dims = [0]} : !sw.tensor<bf16[1, 768]>
  sw.output %y
}

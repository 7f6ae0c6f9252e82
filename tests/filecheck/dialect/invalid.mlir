// RUN: shardwright-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

// CHECK: sw.matmul: its result is written as !sw.tensor<f32[4, 8]>, but inferred as !sw.tensor<f32[4, 8] partial[tp]>
sw.func @stale_layout mesh(tp = 2) (%x: !sw.tensor<f32[4, 6@tp]>, %w: !sw.tensor<f32[6@tp, 8]>) {
  %y = sw.matmul %x, %w : !sw.tensor<f32[4, 8]>
}

// -----
// CHECK: sw.tanh: it is not linear in what is still partial over 'tp'
sw.func @nonlinear mesh(tp = 2) (%x: !sw.tensor<f32[4] partial[tp]>) {
  %y = sw.tanh %x : !sw.tensor<f32[4] partial[tp]>
}

// -----
// A whole term would count once for each rank.
// CHECK: sw.add: it is not linear
sw.func @bias_on_a_pending_sum mesh(tp = 2) (%x: !sw.tensor<f32[4] partial[tp]>, %b: !sw.tensor<f32[4]>) {
  %y = sw.add %x, %b : !sw.tensor<f32[4] partial[tp]>
}

// -----
// CHECK: sw.reshape: its rule has no way to run on (f32[36@tp])
sw.func @cuts_a_head mesh(tp = 2) (%x: !sw.tensor<f32[36@tp]>) {
  %y = sw.reshape %x {shape = [9, 4]} : !sw.tensor<f32[9@tp, 4]>
}

// -----
// CHECK: sw.constant: it declares f32[4] partial[tp]
sw.func @partial_factory mesh(tp = 2) () {
  %y = sw.constant {type = <f32[4] partial[tp]>, value = 1.0} : !sw.tensor<f32[4] partial[tp]>
}

// -----
// CHECK: sw.reshard: cannot reshard {{.*}} its ranks hold unrelated values
sw.func @gathers_what_varies mesh(dp = 2) (%x: !sw.tensor<f32[4] varying[dp]>) {
  %y = sw.reshard %x {to = <f32[4]>} : !sw.tensor<f32[4]>
}

// -----
// CHECK: sw.grad: 'w' is f32[4@dp], but its gradient is f32[4]
sw.func @gradient_in_another_layout mesh(dp = 2) (%x: !sw.tensor<f32[4]>, %w: !sw.tensor<f32[4@dp]> param) {
  sw.output %x
  %g = sw.backward %x : !sw.tensor<f32[4]>
  sw.grad %g {of = "w"}
}

// -----
// CHECK: sw.neg: it reads the result of a collective that is still in flight
sw.func @use_before_wait mesh(dp = 2) (%x: !sw.tensor<f32[4@dp]>) {
  %p = sw.all_gather %x {axes = ["dp"], to = [<f32[4]>], start = true} : !sw.tensor<f32[4] pending>
  %y = sw.neg %p : !sw.tensor<f32[4]>
}

// -----
// CHECK: sw.all_gather: it is started and never waited for
sw.func @no_wait mesh(dp = 2) (%x: !sw.tensor<f32[4@dp]>) {
  %p = sw.all_gather %x {axes = ["dp"], to = [<f32[4]>], start = true} : !sw.tensor<f32[4] pending>
}

// -----
// CHECK: sw.wait: {{.*}} one start that has no other wait
sw.func @two_waits mesh(dp = 2) (%x: !sw.tensor<f32[4@dp]>) {
  %p = sw.all_gather %x {axes = ["dp"], to = [<f32[4]>], start = true} : !sw.tensor<f32[4] pending>
  %y = sw.wait %p : !sw.tensor<f32[4]>
  %z = sw.wait %p : !sw.tensor<f32[4]>
}

// -----
// CHECK: the mesh (dp=2) has no axis 'tp'
sw.func @unknown_axis mesh(dp = 2) (%x: !sw.tensor<f32[4@tp]>) {
}

// -----
// CHECK: %y is not defined above this use
sw.func @use_before_definition () {
  %x = sw.neg %y : !sw.tensor<f32[4]>
  %y = sw.neg %x : !sw.tensor<f32[4]>
}

// -----
// CHECK: there is no parameter 'dims'; the parameters are: order
sw.func @unknown_parameter (%x: !sw.tensor<f32[4, 2]>) {
  %y = sw.transpose %x {dims = [1, 0]} : !sw.tensor<f32[2, 4]>
}

// -----
// CHECK: the parameter 'w' varies along the data axis 'dp'
sw.func @varying_parameter mesh(dp = 2) {plan = [{axis = "dp", role = "fsdp"}]} (%w: !sw.tensor<f32[4] varying[dp]> param) {
  sw.output %w
}

// -----
// CHECK: sw.reshape: it cannot make f32[n, 7] of f32[n, 8]: 8*n is not 7*n
sw.func @loses_elements (%x: !sw.tensor<f32[n, 8]>) {
  %y = sw.reshape %x {shape = [n, 7]} : !sw.tensor<f32[n, 7]>
}

// -----
// CHECK: sw.output: it takes f32[4], but its operand is f32[4@tp]
sw.func @another_layout_than_promised mesh(tp = 2) (%x: !sw.tensor<f32[4@tp]>) {
  sw.output %x {returns = <f32[4]>}
}

// -----
// CHECK: sw.tanh: its rule does not lead from pieces of (f32[4] partial[tp]) to pieces of (f32[4] varying[tp])
sw.func @no_all_reduce mesh(tp = 2) {version = 2, partitioned = true} (
    %x: !sw.tensor<f32[4] varying[tp]> of (4) partial[tp]) {
  %y = sw.tanh %x : !sw.tensor<f32[4] varying[tp]>
}

// -----
// A pending sum is followed through values whose global type is not known.
// CHECK: sw.tanh: it is not linear in what is still partial over 'tp'
sw.func @no_all_reduce_after_local_steps mesh(tp = 2) {version = 2, partitioned = true} (
    %x: !sw.tensor<f32[4] varying[tp]> of (4) partial[tp]) {
  %padded = sw.pad %x {dim = 0, before = 0, after = 4} : !sw.tensor<f32[8] varying[tp]> of ?
  %y = sw.tanh %padded : !sw.tensor<f32[8] varying[tp]> of ?
}

// -----
// CHECK: the argument 'x' is not a rank's piece of f32[4@tp]
sw.func @not_a_piece mesh(tp = 2) {version = 2, partitioned = true} (%x: !sw.tensor<f32[4] varying[tp]> of (4@tp)) {
}

// -----
// CHECK: sw.all_gather: it records another purpose or owner than it has: it carries ('a',)
sw.func @wrong_owner mesh(dp = 2) {version = 2, plan = [{axis = "dp", role = "fsdp"}]} (
    %a: !sw.tensor<f32[4@dp]> param, %b: !sw.tensor<f32[4@dp]> param) {
  %y = sw.all_gather %a {axes = ["dp"], to = [<f32[4]>], purpose = "parameter", of = ["b"]} : !sw.tensor<f32[4]>
}

// -----
// CHECK: sw.iota: it uses the size n above the op that binds it
sw.func @size_before_its_value (%count: !sw.tensor<i64[]>) {
  %y = sw.iota {type = <i64[n]>} : !sw.tensor<i64[n]>
  sw.bind_size %count {symbol = "n"}
}

// -----
// CHECK: sw.bind_size: it binds n, which must be bound once, and in forward
sw.func @size_bound_twice (%count: !sw.tensor<i64[]>) {
  sw.bind_size %count {symbol = "n"}
  sw.bind_size %count {symbol = "n"}
}

// -----
// CHECK: sw.bind_size: it is not linear in what is still partial over 'tp'
sw.func @size_of_a_pending_sum mesh(tp = 2) (%count: !sw.tensor<i64[] partial[tp]>) {
  sw.bind_size %count {symbol = "n"}
}

// -----
// CHECK: an argument has the size n, which is bound only when the function runs
sw.func @argument_of_a_bound_size (%count: !sw.tensor<i64[]>, %x: !sw.tensor<f32[n]>) {
  sw.bind_size %count {symbol = "n"}
}

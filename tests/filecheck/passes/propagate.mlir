// RUN: shardwright-opt %s -p sw-propagate,sw-decompose-reshards | filecheck %s

// A row-split linear whose result is split by sequence needs one reduce-scatter.
// CHECK-LABEL: @sequence_parallel_linear
// CHECK-NOT:   sw.all_
// CHECK:       %[[SUM:.*]] = sw.matmul {{.*}} partial[tp]
// CHECK-NEXT:  sw.reduce_scatter %[[SUM]]
// CHECK-NEXT:  sw.output
sw.func @sequence_parallel_linear mesh(tp = 2) (%x: !sw.tensor<f32[B, S, 4*E@tp]>, %w: !sw.tensor<f32[E, 4*E@tp]> param) {
  %whole_x = sw.reshard %x {to = <f32[B, S, 4*E]>} : !sw.tensor<f32[B, S, 4*E]>
  %whole_w = sw.reshard %w {to = <f32[E, 4*E]>} : !sw.tensor<f32[E, 4*E]>
  %w_t = sw.transpose %whole_w {order = [1, 0]} : !sw.tensor<f32[4*E, E]>
  %y = sw.matmul %whole_x, %w_t : !sw.tensor<f32[B, S, E]>
  %rows = sw.reshard %y {to = <f32[B, S@tp, E]>} : !sw.tensor<f32[B, S@tp, E]>
  sw.output %rows
}

// Pending sums are added before they are reduced.
// CHECK-LABEL: @one_all_reduce
// CHECK:       %[[BOTH:.*]] = sw.add %a, %b {{.*}} partial[tp]
// CHECK-NEXT:  sw.all_reduce %[[BOTH]]
// CHECK-NEXT:  sw.output
sw.func @one_all_reduce mesh(tp = 2) (%a: !sw.tensor<f32[8] partial[tp]>, %b: !sw.tensor<f32[8] partial[tp]>) {
  %whole_a = sw.reshard %a {to = <f32[8]>} : !sw.tensor<f32[8]>
  %whole_b = sw.reshard %b {to = <f32[8]>} : !sw.tensor<f32[8]>
  %sum = sw.add %whole_a, %whole_b : !sw.tensor<f32[8]>
  sw.output %sum
}

// A factory makes only its shard, here of a dimension that is split over two axes.
// CHECK-LABEL: @factory
// CHECK-NEXT:  sw.iota {type = <i64[10@(dp, tp)]>}
// CHECK-NEXT:  sw.output
sw.func @factory mesh(dp = 2, tp = 2) () {
  %all = sw.iota {type = <i64[10]>} : !sw.tensor<i64[10]>
  %mine = sw.reshard %all {to = <i64[10@(dp, tp)]>} : !sw.tensor<i64[10@(dp, tp)]>
  sw.output %mine
}

// A split in the middle of a head has to move, and one between heads does not.
// CHECK-LABEL: @heads
// CHECK:       sw.all_to_all %plain
// CHECK-NOT:   sw.all_
sw.func @heads mesh(tp = 2) (%plain: !sw.tensor<f32[36@tp]>, %factored: !sw.tensor<f32[(9@tp, 4)]>) {
  %a = sw.reshard %plain {to = <f32[36]>} : !sw.tensor<f32[36]>
  %b = sw.reshard %factored {to = <f32[36]>} : !sw.tensor<f32[36]>
  %sum = sw.add %a, %b : !sw.tensor<f32[36]>
  %heads = sw.reshape %sum {shape = [9, 4]} : !sw.tensor<f32[9, 4]>
  %mine = sw.reshard %heads {to = <f32[9@tp, 4]>} : !sw.tensor<f32[9@tp, 4]>
  sw.output %mine
}

// An average that is no parameter's gradient was written on purpose, and stays.
// CHECK-LABEL: @mean_of_batches
// CHECK:       sw.average
// CHECK-NEXT:  sw.all_reduce
sw.func @mean_of_batches mesh(dp = 2, tp = 2) {plan = [{axis = "dp", role = "data", local = true}]} (
    %x: !sw.tensor<f32[4@tp] varying[dp]>) {
  %parts = sw.average %x {axes = ["dp"]} : !sw.tensor<f32[4@tp] partial_avg[dp]>
  %mean = sw.reshard %parts {to = <f32[4@tp]>} : !sw.tensor<f32[4@tp]>
  sw.output %mean
}

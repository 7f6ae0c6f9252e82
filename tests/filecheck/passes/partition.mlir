// RUN: shardwright-opt %s -p sw-partition | filecheck %s

// An uneven shard's size depends on the rank, and so does where its positions start.
// CHECK-LABEL: @uneven
// CHECK:       %x: !sw.tensor<f32[chunk(5, 2, rank_tp), 4] varying[tp]>
// CHECK:       sw.iota {{.*}} start = chunk_start(5, 2, rank_tp)
// CHECK:       sw.reshape %x {shape = [4*chunk(5, 2, rank_tp)]}
sw.func @uneven mesh(tp = 2) (%x: !sw.tensor<f32[5@tp, 4]>) {
  %rows = sw.iota {type = <i64[5@tp]>} : !sw.tensor<i64[5@tp]>
  %flat = sw.reshape %x {shape = [20]} : !sw.tensor<f32[(5@tp, 4)]>
  sw.output %rows
  sw.output %flat {slot = 1}
}

// CHECK-LABEL: @vocabulary
// CHECK:       sw.embedding {{.*}} {entries = 6, start = 3*rank_tp} : !sw.tensor<f32[2, 4] varying[tp]>
// CHECK-NEXT:  sw.all_reduce {{.*}} source = [<f32[2, 4] partial[tp]>]
sw.func @vocabulary mesh(tp = 2) (%table: !sw.tensor<f32[6@tp, 4]> param, %ids: !sw.tensor<i64[2]>) {
  %rows = sw.embedding %table, %ids {entries = 6} : !sw.tensor<f32[2, 4] partial[tp]>
  %y = sw.reshard %rows {to = <f32[2, 4]>} : !sw.tensor<f32[2, 4]>
  sw.output %y
}

// A type records what it is a piece of, and an output what the caller was promised.
// CHECK-LABEL: @pieces
// CHECK:       %x: !sw.tensor<f32[4, 3] varying[tp]> of (4, 6@tp)
// CHECK:       sw.sum {{.*}} : !sw.tensor<f32[4, 1] varying[tp]> of (4, 1) partial[tp]
// CHECK:       sw.output {{.*}} {returns = <f32[4, 1]>}
sw.func @pieces mesh(tp = 2) (%x: !sw.tensor<f32[4, 6@tp]>) {
  %terms = sw.sum %x {dims = [1]} : !sw.tensor<f32[4, 1] partial[tp]>
  %y = sw.reshard %terms {to = <f32[4, 1]>} : !sw.tensor<f32[4, 1]>
  sw.output %y
}

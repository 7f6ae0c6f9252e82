// RUN: shardwright-opt %s -p sw-decompose-reshards,sw-partition,sw-schedule | filecheck %s

// While a layer computes, the next one's second step runs, and the first step of the one after that.
// CHECK:      sw.all_gather %a
// CHECK:      %[[B:.*]] = sw.all_gather %b
// CHECK:      %[[HALF:.*]] = sw.wait %[[B]]
// CHECK-NEXT: %[[WHOLE:.*]] = sw.all_gather %[[HALF]]
// CHECK-NEXT: %[[C:.*]] = sw.all_gather %c
// CHECK:      sw.matmul
// CHECK-NEXT: sw.wait %[[WHOLE]]
// CHECK-NEXT: sw.wait %[[C]]
// CHECK-NEXT: sw.all_gather
// CHECK-NEXT: sw.matmul
sw.func @layers mesh(dp = 2, cp = 2) {plan = [{axis = "dp", role = "fsdp"}, {axis = "cp", role = "context"}]} (
    %x: !sw.tensor<f32[4, 4]>, %a: !sw.tensor<f32[4@(cp, dp), 4]> param,
    %b: !sw.tensor<f32[4@(cp, dp), 4]> param, %c: !sw.tensor<f32[4@(cp, dp), 4]> param) {
  %whole_a = sw.reshard %a {to = <f32[4, 4]>} : !sw.tensor<f32[4, 4]>
  %first = sw.matmul %x, %whole_a : !sw.tensor<f32[4, 4]>
  %whole_b = sw.reshard %b {to = <f32[4, 4]>} : !sw.tensor<f32[4, 4]>
  %second = sw.matmul %first, %whole_b : !sw.tensor<f32[4, 4]>
  %whole_c = sw.reshard %c {to = <f32[4, 4]>} : !sw.tensor<f32[4, 4]>
  %third = sw.matmul %second, %whole_c : !sw.tensor<f32[4, 4]>
  sw.output %third
}

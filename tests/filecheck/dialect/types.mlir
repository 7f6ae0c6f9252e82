// RUN: shardwright-opt %s | shardwright-opt | filecheck %s
// RUN: shardwright-opt %s --print-op-generic --print-debuginfo | shardwright-opt | filecheck %s

// CHECK-LABEL: @layouts
// CHECK-NEXT:  bf16[batch@dp, seq, 4096@tp]
// CHECK-NEXT:  f32[8, 16] partial[tp]
// CHECK-NEXT:  f32[10@(dp, tp), 16]
// CHECK-NEXT:  f32[n, 16] varying[dp]
// CHECK-NEXT:  f32[(3, 9@tp, 64)@dp, 8]
// CHECK-NEXT:  f32[(16@tp | 2, 3@tp, 4)]
sw.func @layouts mesh(dp = 2, tp = 2) (
    %a: !sw.tensor<bf16[batch@dp, seq, 4096@tp]>,
    %b: !sw.tensor<f32[8, 16] partial[tp]>,
    %c: !sw.tensor<f32[10@(dp, tp), 16]>,
    %d: !sw.tensor<f32[n, 16] varying[dp]>,
    %e: !sw.tensor<f32[(3, 9@tp, 64)@dp, 8]> param "qkv",
    %f: !sw.tensor<f32[(16@tp | 3@tp, 4 | 3@tp, 4)]>) {
}

// Equal cuts have one spelling.
// CHECK-LABEL: @canonical
// CHECK-NEXT:  f32[4096@tp]
// CHECK-NEXT:  f32[(3, 4096@tp)]
// CHECK-NEXT:  f32[a*b + 2*a]
sw.func @canonical mesh(tp = 2) (
    %a: !sw.tensor<f32[(32@tp, 128)]>,
    %b: !sw.tensor<f32[(3, 32@tp, 128)]>,
    %c: !sw.tensor<f32[a + b*a + a]>) {
}

// CHECK-LABEL: @parameters_and_locations
// CHECK:       value = -0.0} : {{.*}} loc("blocks.0"("model.py":7:0))
// CHECK:       arguments = [$0, -1], {{.*}} keywords = {{\[\[}}"dtype", #float32]]
sw.func @parameters_and_locations (%x: !sw.tensor<f32[4]>) {
  %zero = sw.constant {type = <f32[]>, value = -0.0} : !sw.tensor<f32[]> loc("blocks.0"("model.py":7:0))
  %y = sw.opaque %x {target = "aten.cumsum.default", arguments = [$0, -1], operands = [<f32[4]>],
                     results = [<f32[4]>], keywords = [["dtype", #float32]]} : !sw.tensor<f32[4]>
}

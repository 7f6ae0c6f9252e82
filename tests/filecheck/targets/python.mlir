// RUN: shardwright-opt %S/../inputs/mlp.mlir -p sw-fsdp{axis=dp},sw-lower{fuse=false} -t python | filecheck %s

// CHECK-LABEL: def forward(rt, sizes, args):
// CHECK:       all_gather = rt.all_gather('dp', [up, down]
// CHECK:       = all_gather.wait()
// CHECK:       [[WIDE:[a-z_0-9]+]] = torch.mm(x,
// CHECK:       [[WIDE]].relu_()
// CHECK-LABEL: def backward(rt, sizes, saved, grads):
// CHECK:       rt.reduce_scatter('dp',

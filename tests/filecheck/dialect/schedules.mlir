// RUN: shardwright-opt %s --split-input-file --verify-diagnostics | filecheck %s

// A send may wait for its receive, as NCCL's does.
// CHECK: the schedule would mix up messages: rank 1 is at channel 1 when rank 0 is at channel 0
sw.func @both_send_first mesh(pp = 2, _microbatch = 1) {version = 2, plan = [{axis = "pp", role = "pipeline"}], partitioned = true, pipelining = {axis = "pp", schedule = "1f1b", stages = [{rank = 0}, {rank = 1}], orders = [["0 r1 3", ""], ["1 r0 2", ""]]}} (%x: !sw.tensor<f32[4]>) {
  sw.task {work = "once", stage = 0}
  sw.send %x {channel = 0}
  sw.task {work = "once", stage = 1}
  sw.send %x {channel = 1}
  sw.task {work = "once", stage = 1}
  %got0 = sw.receive {channel = 0, types = [<f32[4]>]} : !sw.tensor<f32[4]>
  sw.task {work = "once", stage = 0}
  %got1 = sw.receive {channel = 1, types = [<f32[4]>]} : !sw.tensor<f32[4]>
}

// -----
// CHECK: the schedule would
sw.func @both_wait_first mesh(pp = 2, _microbatch = 1) {version = 2, plan = [{axis = "pp", role = "pipeline"}], partitioned = true, pipelining = {axis = "pp", schedule = "1f1b", stages = [{rank = 0}, {rank = 1}], orders = [["r1 3 0", ""], ["r0 2 1", ""]]}} (%x: !sw.tensor<f32[4]>) {
  sw.task {work = "once", stage = 0}
  sw.send %x {channel = 0}
  sw.task {work = "once", stage = 1}
  sw.send %x {channel = 1}
  sw.task {work = "once", stage = 1}
  %got0 = sw.receive {channel = 0, types = [<f32[4]>]} : !sw.tensor<f32[4]>
  sw.task {work = "once", stage = 0}
  %got1 = sw.receive {channel = 1, types = [<f32[4]>]} : !sw.tensor<f32[4]>
}

// -----
// CHECK: the schedule would hang: rank 0 waits for rank 1 on channel 0
sw.func @never_posted mesh(pp = 2, _microbatch = 1) {version = 2, plan = [{axis = "pp", role = "pipeline"}], partitioned = true, pipelining = {axis = "pp", schedule = "1f1b", stages = [{rank = 0}, {rank = 1}], orders = [["0", ""], ["1", ""]]}} (%x: !sw.tensor<f32[4]>) {
  sw.task {work = "once", stage = 0}
  sw.send %x {channel = 0}
  sw.task {work = "once", stage = 1}
  %got0 = sw.receive {channel = 0, types = [<f32[4]>]} : !sw.tensor<f32[4]>
}

// -----
// CHECK: rank 1 runs {{.*}} 0 times, and not 1
sw.func @task_left_out mesh(pp = 2, _microbatch = 1) {version = 2, plan = [{axis = "pp", role = "pipeline"}], partitioned = true, pipelining = {axis = "pp", schedule = "1f1b", stages = [{rank = 0}, {rank = 1}], orders = [["0", ""], ["r0", ""]]}} (%x: !sw.tensor<f32[4]>) {
  sw.task {work = "once", stage = 0}
  sw.send %x {channel = 0}
  sw.task {work = "once", stage = 1}
  %got0 = sw.receive {channel = 0, types = [<f32[4]>]} : !sw.tensor<f32[4]>
}

// -----
// CHECK: sw.send: nothing receives from its channel
sw.func @no_receive mesh(pp = 2, _microbatch = 1) {version = 2, plan = [{axis = "pp", role = "pipeline"}], partitioned = true, pipelining = {axis = "pp", schedule = "1f1b", stages = [{rank = 0}, {rank = 1}], orders = [["0", ""], ["", ""]]}} (%x: !sw.tensor<f32[4]>) {
  sw.task {work = "once", stage = 0}
  sw.send %x {channel = 0}
}

// -----
// CHECK: sw.receive:
sw.func @other_type mesh(pp = 2, _microbatch = 1) {version = 2, plan = [{axis = "pp", role = "pipeline"}], partitioned = true, pipelining = {axis = "pp", schedule = "1f1b", stages = [{rank = 0}, {rank = 1}], orders = [["0", ""], ["r0 1", ""]]}} (%x: !sw.tensor<f32[4]>) {
  sw.task {work = "once", stage = 0}
  sw.send %x {channel = 0}
  sw.task {work = "once", stage = 1}
  %got0 = sw.receive {channel = 0, types = [<f32[5]>]} : !sw.tensor<f32[5]>
}

// -----
// CHECK: sw.neg: it reads what {{.*}} made on another rank
sw.func @not_sent mesh(pp = 2, _microbatch = 1) {version = 2, plan = [{axis = "pp", role = "pipeline"}], partitioned = true, pipelining = {axis = "pp", schedule = "1f1b", stages = [{rank = 0}, {rank = 1}], orders = [["0", ""], ["1", ""]]}} (%x: !sw.tensor<f32[4]>) {
  sw.task {work = "once", stage = 0}
  %y = sw.exp %x : !sw.tensor<f32[4]>
  sw.task {work = "once", stage = 1}
  %z = sw.neg %y : !sw.tensor<f32[4]>
}

// -----
// CHECK: @in_turn
sw.func @in_turn mesh(pp = 2, _microbatch = 1) {version = 2, plan = [{axis = "pp", role = "pipeline"}], partitioned = true, pipelining = {axis = "pp", schedule = "1f1b", stages = [{rank = 0}, {rank = 1}], orders = [["0 r1 3", ""], ["r0 1 2", ""]]}} (%x: !sw.tensor<f32[4]>) {
  sw.task {work = "once", stage = 0}
  sw.send %x {channel = 0}
  sw.task {work = "once", stage = 1}
  sw.send %x {channel = 1}
  sw.task {work = "once", stage = 1}
  %got0 = sw.receive {channel = 0, types = [<f32[4]>]} : !sw.tensor<f32[4]>
  sw.task {work = "once", stage = 0}
  %got1 = sw.receive {channel = 1, types = [<f32[4]>]} : !sw.tensor<f32[4]>
}

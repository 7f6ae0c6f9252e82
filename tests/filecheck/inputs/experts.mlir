// Four experts of one matrix each, as they are traced: six tokens are sorted by their two choices.
sw.func @mixture mesh(ep = 2) (
    %choices: !sw.tensor<i64[6, 2]>,
    %x: !sw.tensor<f32[6, 8]>,
    %experts: !sw.tensor<f32[4, 8, 8]> param) {
  %flat = sw.reshape %choices {shape = [12]} : !sw.tensor<i64[12]>
  %sorted, %order = sw.opaque %flat {target = "aten.sort.stable", arguments = [$0], operands = [<i64[12]>], results = [<i64[12]>, <i64[12]>], keywords = [["stable", true], ["dim", -1], ["descending", false]], factors = "_ -> _, _"} : !sw.tensor<i64[12]>, !sw.tensor<i64[12]>
  %tokens = sw.opaque %order {target = "aten.floor_divide.default", arguments = [$0, 2], operands = [<i64[12]>], results = [<i64[12]>], factors = "d0 -> d0"} : !sw.tensor<i64[12]>
  %floats = sw.cast %flat {dtype = "f32"} : !sw.tensor<f32[12]>
  %counts = sw.opaque %floats {target = "aten.histc.default", arguments = [$0, 4, 0, 4], operands = [<f32[12]>], results = [<f32[4]>]} : !sw.tensor<f32[4]>
  %totals = sw.opaque %counts {target = "aten.cumsum.default", arguments = [$0, 0], operands = [<f32[4]>], results = [<f32[4]>], factors = "_ -> _"} : !sw.tensor<f32[4]>
  %ends = sw.cast %totals {dtype = "i32"} : !sw.tensor<i32[4]>
  %zeros = sw.constant {type = <f32[6, 8]>, value = 0.0} : !sw.tensor<f32[6, 8]>
  %rows = sw.opaque %x, %tokens {target = "aten.index.Tensor", arguments = [$0, [$1]], operands = [<f32[6, 8]>, <i64[12]>], results = [<f32[12, 8]>], factors = "_ d1, i0 -> i0 d1"} : !sw.tensor<f32[12, 8]>
  %products = sw.grouped_matmul %rows, %experts, %ends : !sw.tensor<f32[12, 8]>
  %y = sw.opaque %zeros, %tokens, %products {target = "aten.index_add.default", arguments = [$0, 0, $1, $2], operands = [<f32[6, 8]>, <i64[12]>, <f32[12, 8]>], results = [<f32[6, 8]>], keywords = [["alpha", 1]], factors = "_ d1, _, _ d1 -> _ d1"} : !sw.tensor<f32[6, 8]>
  sw.output %y
  %dy = sw.backward %y : !sw.tensor<f32[6, 8]>
  %dproducts = sw.opaque %dy, %tokens {target = "aten.index_select.default", arguments = [$0, 0, $1], operands = [<f32[6, 8]>, <i64[12]>], results = [<f32[12, 8]>], factors = "_ d1, picked -> picked d1"} : !sw.tensor<f32[12, 8]>
  %rows_t = sw.transpose %rows {order = [1, 0]} : !sw.tensor<f32[8, 12]>
  %dexperts = sw.grouped_matmul %rows_t, %dproducts, %ends : !sw.tensor<f32[4, 8, 8]>
  sw.grad %dexperts {of = "experts"}
}

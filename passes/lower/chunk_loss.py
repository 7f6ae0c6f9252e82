"""`sw-chunk-loss`: the output layer and its loss run on a few rows at a time, so the logits are never held.

If their gradients are a multiple of one incoming scalar, forward computes them for 1 and backward multiplies.
Otherwise, and in fp16, where they would underflow without that scalar, backward makes the logits again.
"""

from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass

from ...dialects.attributes import piece_attr
from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.literals import Scalar
from ...dialects.ops import Op, Value, global_type_of, set_type, type_of, types_of
from ...dialects.pieces import offer_global_type
from ...dialects.primitive import Primitive
from ...dialects.primitives import Broadcast, Cast, Concat, Constant, Pointwise, Reshape, Slice
from ...errors import IRError
from ...sharding.dtypes import DTYPES, HALVES, accumulator, is_float
from ...sharding.sizes import Size, call
from ..analysis.logits import (
    NotRowwise,
    Region,
    is_large,
    ops_on_logits,
    output_layers_to_rewrite,
    region_of,
    scaled_values,
)
from ..analysis.rows import RowDims, RowForm, chunk_type, on_chunk
from ..func_pass import FuncPass
from ..pipelining.cut import runs_ahead

MOST_CHUNKS, LEAST_ROWS = 16, 128


def chunk_count(layer: Op, func: FuncOp) -> int:
    """Each chunk adds to the weight's gradient, so none has fewer elements than that."""
    inputs = type_of(layer.operands[0])
    rows, width = map(func.info.costs.estimate, inputs.shape)
    count = min(MOST_CHUNKS, rows // max(width, LEAST_ROWS))
    # That sum is in f32, and 16-bit logits must save more than it takes.
    return count if count >= (4 if inputs.dtype in HALVES else 2) else 1


class _Chunker(Rewriter):
    def __init__(self, func: FuncOp, layer: Op, count: int) -> None:
        super().__init__(func)
        self._layer, self._rows, self._count = layer, type_of(layer.results[0]).shape[0], count
        self._ops, self._done = list(func.ops()), set[Op]()
        self._sums: dict[Value, Value] = {}

    def _local(self, primitive: Primitive, *operands: Value) -> Sequence[Value]:
        """The results of an op on chunks, which are pieces of no global tensor."""
        results = self.emit(primitive, *operands)
        for value in results if self.is_local else ():
            set_type(value, piece_attr(type_of(value), None))
        return results

    def _shaped(self, value: Value, shape: Sequence[Size]) -> Value:
        return value if type_of(value).shape == tuple(shape) else self._local(Reshape(tuple(shape)), value)[0]

    def _as(self, value: Value, dtype: str) -> Value:
        return value if type_of(value).dtype == dtype else self._local(Cast(dtype), value)[0]

    def _flat(self, value: Value, port: int, form: RowForm) -> Value:
        if shape := dict(form.repeated).get(port):
            (value,) = self._local(Broadcast(type_of(value)._replace(shape=shape)), value)
        return self._shaped(value, chunk_type(type_of(value), form.ports[port], self._rows).shape)

    def _run_chunk(
        self, region: Region, outside: Mapping[tuple[Op, int], Value], index: int
    ) -> dict[Value, Value]:
        start, length = (call(name, self._rows, self._count, index) for name in ("chunk_start", "chunk"))
        start, length = (start, length) if self._count > 1 else (0, self._rows)
        made: dict[Value, Value] = {}
        slices: dict[tuple[Value, RowDims], Value] = {}
        for op, form in region.forms.items():
            self.location, operands = op.location, []
            for port, (old, dims) in enumerate(zip(op.operands, form.ports)):
                value = made.get(old) or outside[op, port]
                if old not in made and dims and self._count > 1:
                    if (value, dims) not in slices:
                        (slices[value, dims],) = self._local(Slice(dims[-1], start, length), value)
                    value = slices[value, dims]
                operands.append(value)
            pairs = zip(types_of(op.results), form.ports[len(operands) :])
            results = [chunk_type(tensor, dims, length) for tensor, dims in pairs]
            primitive = on_chunk(op.primitive, types_of(operands), results)
            if self._count > 1 and not form.ports[-1]:
                # The vendor's call adds such a term to its sum, with no pass over either.
                primitive = primitive.giving_f32(types_of(operands)) or primitive
            made.update(zip(op.results, self._local(primitive, *operands)))
            self._add_terms(op, form, made)
        return made

    def _add_terms(self, op: Op, form: RowForm, made: Mapping[Value, Value]) -> None:
        for old, dims in zip(op.results, form.ports[len(op.operands) :]):
            if not dims:
                dtype, total = type_of(old).dtype, self._sums.get(old)
                term = self._as(
                    made[old], accumulator(dtype) if is_float(dtype) and self._count > 1 else dtype
                )
                self._sums[old] = term if total is None else self._local(Pointwise("add"), total, term)[0]

    def _run_region(self, region: Region, given: Mapping[Value, Value]) -> dict[Value, Value]:
        """The region's results that are not large, with sums still in f32. `given` replaces some values."""
        inner = {value for op in region.forms for value in op.results}
        outside = {}
        for op, form in region.forms.items():
            self.location = op.location
            for port, old in enumerate(op.operands):
                if old not in inner:
                    value = given.get(old) or self.values[old]
                    outside[op, port] = self._flat(value, port, form) if form.ports[port] else value
        self._sums = {}
        chunks = [self._run_chunk(region, outside, index) for index in range(self._count)]
        results = dict(self._sums)
        for op, form in region.forms.items():
            self.location = op.location
            for old, dims in zip(op.results, form.ports[len(op.operands) :]):
                if dims and not is_large(old, self._layer):
                    pieces = [made[old] for made in chunks]
                    # A collective says what its result is a piece of, so even one chunk gets an op.
                    join = Concat(dims[-1]) if pieces[1:] else Reshape(type_of(pieces[0]).shape)
                    (results[old],) = self._local(join, *pieces)
        return results

    def _hand_over(self, op: Op, results: Mapping[Value, Value], factor: Value | None = None) -> None:
        """Let what a region has made stand for the results of one of its ops."""
        self.location = op.location
        for old in filter(results.__contains__, op.results):
            value, dtype = results[old], type_of(old).dtype
            if factor is not None:
                wide = max(dtype, type_of(value).dtype, type_of(factor).dtype, key=lambda x: DTYPES[x].bytes)
                (value,) = self._local(
                    Pointwise("mul"), self._as(value, wide), self._shaped(self._as(factor, wide), ())
                )
            (self.values[old],) = self._local(Reshape(type_of(old).shape), self._as(value, dtype))
            offer_global_type(self.values[old], global_type_of(old), self.mesh)

    def _run_early(self, ops: Sequence[Op], given: dict[Value, Value]) -> None:
        """Run ops ahead of their place. Those that read `given` values add to them, and run again later."""
        for op in (op for op in ops if op not in self._done):
            if given.keys().isdisjoint(op.operands):
                self.copy(op)
                self._done.add(op)
            else:
                self.location, operands = op.location, [given.get(x) or self.values[x] for x in op.operands]
                given.update(zip(op.results, self.emit(op.primitive, *operands, like=op.results)))

    def rewrite(
        self, regions: Mapping[Op, Region], gradient: Value | None = None, scaled: Set[Value] = frozenset()
    ) -> None:
        """Run each region at its first op. It takes `gradient` as 1, and multiplies `scaled` by it later."""
        results: dict[int, dict[Value, Value]] = {}
        for op in self._ops:
            if (region := regions.get(op)) is None:
                if op not in self._done:
                    self.copy(op)
                continue
            if id(region) not in results:
                given: dict[Value, Value] = {}
                if gradient is not None:
                    (given[gradient],) = self.emit(
                        Constant(type_of(gradient), Scalar.of(1.0)), like=[gradient]
                    )
                self._run_early(region.early, given)
                results[id(region)] = self._run_region(region, given)
            factor = None if gradient is None or scaled.isdisjoint(op.results) else self.values[gradient]
            self._hand_over(op, results[id(region)], factor)
        self.finish()


def _ahead_of_backward(func: FuncOp, layer: Op, large: Mapping[Op, RowForm], count: int) -> bool:
    """Compute the gradients in forward, if that can be done."""
    ops, marker = list(func.ops()), func.phases()[1]
    values = [value for op in large for value in (*op.operands, *op.results)]
    if marker is None or any(tensor.dtype == "f16" for tensor in types_of(values)):
        return False
    if func.info.pipelining and not runs_ahead(func):
        # Each micro-batch would hold a gradient of the weight.
        return False
    try:
        region = region_of(large, ops)
    except NotRowwise:
        return False
    if (found := scaled_values(region, marker)) is None:
        return False
    _Chunker(func, layer, count).rewrite(dict.fromkeys(region.forms, region), *found)
    return True


def _in_each_phase(func: FuncOp, layer: Op, large: Mapping[Op, RowForm], count: int) -> None:
    """Run forward's ops in chunks, and backward's on logits that are made again."""
    ops, forward = list(func.ops()), set(func.forward_ops())
    first = region_of({op: form for op, form in large.items() if op in forward}, ops)
    regions = dict.fromkeys(first.forms, first)
    if later := {op: form for op, form in large.items() if op not in forward}:
        second, again = region_of(later, ops), dict[Op, RowForm]()
        read = {value for op in second.forms for value in op.operands}
        for op in reversed(first.forms):
            if any(value in read and is_large(value, layer) for value in op.results):
                again[op] = first.forms[op]
                read.update(op.operands)
        with_logits = Region(dict(reversed(again.items())) | second.forms, second.early)
        regions |= dict.fromkeys(second.forms, with_logits)
    _Chunker(func, layer, count).rewrite(regions)


@dataclass(frozen=True)
class ChunkLossPass(FuncPass):
    """Runs each output layer whose logits only a loss reads in `chunks` of rows, by default up to 16."""

    name = "sw-chunk-loss"
    chunks: int | None = None

    def _chunk(self, func: FuncOp, layer: Op) -> None:
        info, count = func.info, self.chunks or chunk_count(layer, func)
        # Whether backward gathers the weight must not depend on a rank's own batch.
        if count > 1 or (info.gathers_beside_other_batches and info.gathers_again):
            with suppress(NotRowwise):
                large = ops_on_logits(layer)
                if not _ahead_of_backward(func, layer, large, count) and count > 1:
                    _in_each_phase(func, layer, large, count)

    def run(self, func: FuncOp) -> None:
        ops = self.unfused_ops(func)
        if not func.info.partitioned or any(t.pending for op in ops for t in types_of(op.results)):
            raise IRError(f"{self.name} must run after sw-partition, and before sw-schedule.")
        for layer in output_layers_to_rewrite(func):
            self._chunk(func, layer)

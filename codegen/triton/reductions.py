"""Schedules for kernels that reduce. Sums of floats are kept in f32 at least, and round once."""

from collections.abc import Sequence

from ...dialects.access import reduced_position
from ...dialects.indexing import unflatten
from ...dialects.kernel import KernelOp, Space
from ...dialects.ops import Op, Value, primitive_of, producer, type_of
from ...dialects.primitives import Pointwise, Reduce
from ...sharding.dtypes import DTYPES, is_float
from ...sharding.sizes import Size, call
from . import expressions
from .body import ALIGNMENT, Body
from .expressions import TYPES, Term, held_as

_ROW, _COLUMN = frozenset(["row"]), frozenset(["column"])
# With so few rows, or so many columns, one program for each block of columns does it all.
_FEW_ROWS, _MANY_COLUMNS = 64, 1 << 17


def accumulator_of(op: Op) -> str:
    dtype = type_of(op.results[0]).dtype
    return held_as(dtype) if is_float(dtype) or DTYPES[dtype].bytes >= 4 else "i32"


def splits(space: Space, reduces_rows: bool) -> Size | None:
    """How many programs share each column's sum, or None if one finishes it.

    It follows from the sizes alone, so that every rank adds in the same order on any device.
    """
    rows, columns = space
    if reduces_rows:
        assert isinstance(columns, int)
        # An H100 has 132 multiprocessors, and the narrower the rows, the more programs each can hold.
        each = 1 if columns > 4096 else 2 if columns > 1024 else 8
        return call("min", call("div", rows + 15, 16), 132 * each)
    if (isinstance(rows, int) and rows <= _FEW_ROWS) or (
        isinstance(columns, int) and columns >= _MANY_COLUMNS
    ):
        return None
    # About a million partial sums, which makes 32 programs for each multiprocessor.
    enough = call("min", 4096, call("div", columns + (1 << 20), call("max", columns, 1)))
    return call("min", call("div", rows + 31, 32), enough)


def _online_maximum(op: Op) -> Op | None:
    """The maximum in `sum(exp(x - max(x)))`, if `op` is such a sum."""
    if op.primitive.name != "sum" or primitive_of(op.operands[0]) != Pointwise("exp"):
        return None
    shifted, dtype = producer(op.operands[0]).operands[0], type_of(op.operands[0]).dtype
    if primitive_of(shifted) != Pointwise("sub") or held_as(dtype) != dtype:
        return None
    x, top = producer(shifted).operands
    assert isinstance(op.primitive, Reduce)
    is_maximum = primitive_of(top) == Reduce("max", op.primitive.dims) and producer(top).operands[0] is x
    return producer(top) if is_maximum else None


class Reducer:
    def __init__(self, body: Body, space: Space) -> None:
        self.body, self.space = body, space
        self.kernel: KernelOp = body.kernel
        directions = self.kernel.reductions()
        self.along_rows = [op for op, role in directions.items() if role == "row"]
        self.along_columns = [op for op, role in directions.items() if role == "column"]
        body.extents, body.masked = {"row": space.rows, "column": space.columns}, {"row", "column"}

    def _rows_from(self, first: str, count: Size | None = None) -> None:
        self.body.line(f"row = {first} + tl.arange(0, ROWS).to(INDEX)[:, None]")
        self.body.line(f"row_mask = row < {self.body.size(self.space.rows if count is None else count)}")

    def _columns_from(self, first: str) -> None:
        columns = self.space.columns
        self.body.line(f"column = {first}{' + ' if first else ''}tl.arange(0, COLUMNS).to(INDEX)[None, :]")
        if not first and isinstance(columns, int) and columns.bit_count() == 1:
            self.body.masked.discard("column")
        else:
            self.body.line(f"column_mask = column < {self.body.size(columns)}")

    def _identity(self, op: Op) -> Term:
        low, high = expressions.limits(type_of(op.results[0]).dtype)
        return expressions.number({"sum": 0, "max": low, "min": high}[op.primitive.name], accumulator_of(op))

    def _masked(self, op: Op, text: str, along: str) -> str:
        if along not in self.body.masked:
            return text
        return expressions.pointwise(
            "where", [Term(f"{along}_mask"), Term(text), self._identity(op)], accumulator_of(op)
        )

    def _addends(self, op: Op) -> str:
        """What a tile brings to a reduction, with the identity where the tile reaches past the end."""
        row, column = self.space.row, self.space.column
        along, ends = ("column", (row, column)) if op in self.along_rows else ("row", (column, row))
        dtype, wide = type_of(op.operands[0]).dtype, accumulator_of(op)
        term = self.body.value(op.operands[0], reduced_position(op, *ends))
        text = expressions.typed(term, dtype) + ("" if held_as(dtype) == wide else f".to({TYPES[wide]})")
        if along not in self.body.masked and along not in term.variables:
            text = f"tl.where(column >= 0, {text}, {text})"
        return self._masked(op, text, along)

    def _accumulator(self, op: Op, shape: str = "(ROWS, COLUMNS)") -> str:
        name = self.body.namer.fresh(f"running_{op.primitive.name}")
        self.body.line(f"{name} = tl.full({shape}, {self._identity(op).text}, {TYPES[accumulator_of(op)]})")
        return name

    def _accumulate(self, op: Op, name: str, text: str) -> None:
        kind = op.primitive.name
        self.body.line(f"{name} += {text}" if kind == "sum" else f"{name} = fn.{kind}imum({name}, {text})")

    def _reduction(self, op: Op, text: str, axis: int) -> str:
        kind = op.primitive.name
        return (
            f"tl.sum({text}, {axis}, keep_dims=True)" if kind == "sum" else f"fn.{kind}_along({text}, {axis})"
        )

    def _finish(self, op: Op, text: str, variables: frozenset[str]) -> None:
        dtype = type_of(op.results[0]).dtype
        if op.primitive.name == "sum" or not is_float(dtype):
            text = expressions.cast(Term(text), accumulator_of(op), dtype)
        self.body.reduced[op.results[0]] = self.body.define(op.primitive.name, text, variables, op)

    def _results(self, role: str) -> list[int]:
        return [result for result, other in enumerate(self.kernel.info.roles) if other == role]

    def _store(self, role: str, results: Sequence[int]) -> None:
        values, index = [self.kernel.yielded[result] for result in results], self.space.index(role)
        terms = [self.body.value(value, unflatten(index, type_of(value).shape)) for value in values]
        offset = f"(row * {self.body.size(self.space.columns)} + column)" if role == "element" else role
        for result, term in zip(results, terms):
            self.body.store(result, term, offset, {"row", "column"} if role == "element" else {role})

    def _whole_rows(self, accumulators: dict[Op, str]) -> None:
        for op in self.along_rows:
            self._finish(op, self._reduction(op, self._addends(op), 1), _ROW)
        for op, name in accumulators.items():
            self._accumulate(op, name, self._addends(op))
        for role in ("element", "row"):
            self._store(role, self._results(role))

    def write_rows(self) -> None:
        """Write a kernel whose programs each hold a few whole rows, and so read them once."""
        self._rows_from("tl.program_id(0).to(INDEX) * ROWS")
        self._columns_from("")
        self._whole_rows({})

    def write_columns(self, count: Size | None) -> None:
        """Write a kernel whose `count` programs each reduce every `count`th block of rows to partials."""
        body, rows = self.body, self.body.size(self.space.rows)
        self._columns_from("" if self.along_rows else "tl.program_id(0).to(INDEX) * COLUMNS")
        accumulators = {op: self._accumulator(op) for op in self.along_columns}
        if count is not None:
            body.line("split = tl.program_id(1).to(INDEX)")
        steps = f"0, {rows}, ROWS" if count is None else f"split * ROWS, {rows}, tl.num_programs(1) * ROWS"
        with body.block(body.pipelined(steps) if self.along_rows else f"for start in range({steps}):"):
            self._rows_from("start")
            self._whole_rows(accumulators)
        if count is None:
            self._finish_columns(accumulators)
            return
        for index, (op, name) in enumerate(accumulators.items()):
            address = f"{body.tensor('partials', index)} + (split * {body.size(self.space.columns)} + column)"
            body.line(f"tl.store({address}, {self._reduction(op, name, 0)}{body.mask(_COLUMN)})")

    def write_totals(self, count: Size) -> None:
        """Reduces the partials, and computes what follows from them."""
        body = self.body
        self._columns_from("tl.program_id(0).to(INDEX) * COLUMNS")
        accumulators = {op: self._accumulator(op) for op in self.along_columns}
        with body.block(f"for start in range(0, {body.size(count)}, ROWS):"):
            self._rows_from("start", count)
            for index, (op, name) in enumerate(accumulators.items()):
                address = (
                    f"{body.tensor('partials', index)} + (row * {body.size(self.space.columns)} + column)"
                )
                self._accumulate(
                    op, name, self._masked(op, f"tl.load({address}, row_mask & column_mask)", "row")
                )
        self._finish_columns(accumulators)

    def _finish_columns(self, accumulators: dict[Op, str]) -> None:
        for op, name in accumulators.items():
            self._finish(op, self._reduction(op, name, 0), _COLUMN)
        self._store("column", self._results("column"))

    def write_looped(self) -> None:
        """Write a kernel for rows too long to hold. It reads them once for each dependent reduction."""
        online = {op: top for op in self.along_rows if (top := _online_maximum(op)) in self.along_rows}
        online = {top: op for op, top in online.items() if top is not None}
        passes = self._passes({op: top for top, op in online.items()})
        self._rows_from("tl.program_id(0).to(INDEX) * ROWS")
        for number in range(max(passes.values()) + 1):
            ops = [op for op in self.along_rows if passes[op.results[0]] == number + 1]
            results = [i for i in self._results("element") if passes[self.kernel.yielded[i]] == number]
            if ops or results:
                self._write_pass(ops, results, {top: op for top, op in online.items() if top in ops})
        self._store("row", self._results("row"))

    def _passes(self, maxima: dict[Op, Op]) -> dict[Value, int]:
        """How many passes over the row must end before each value is known."""
        passes: dict[Value, int] = dict.fromkeys(self.kernel.body.args, 0)
        for op in self.kernel.ops():
            before = max((passes[value] for value in op.operands), default=0)
            passes.update(dict.fromkeys(op.results, before + (op in self.along_rows and op not in maxima)))
        return passes

    def _write_pass(self, ops: list[Op], results: list[int], online: dict[Op, Op]) -> None:
        body, columns = self.body, self.body.size(self.space.columns)
        names = {op: self._accumulator(op, "(ROWS, 1)" if op in online else "(ROWS, COLUMNS)") for op in ops}
        skews = body.should_skew(self.space)
        end = f"{columns} + {ALIGNMENT - 1}" if skews else columns
        with body.block(body.pipelined(f"0, {end}, COLUMNS"), hoisting=True):
            body.skewed_columns(self.space, "start") if skews else self._columns_from("start")
            for op in ops:
                if op in online:
                    state = f"{names[op]}, {names[online[op]]}"
                    body.line(f"{state} = fn.online_softmax({state}, {self._addends(op)})")
                elif op not in online.values():
                    self._accumulate(op, names[op], self._addends(op))
            self._store("element", results)
        tops = {op: top for top, op in online.items()}
        for op in ops:
            text = names[op] if op in online else self._reduction(op, names[op], 1)
            if op in tops:
                text = f"fn.online_total({names[tops[op]]}, {text}, {columns})"
            self._finish(op, text, _ROW)

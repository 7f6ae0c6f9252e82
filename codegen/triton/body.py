"""Writes the lines that compute a kernel's values at given positions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, cast

from xdsl.ir import BlockArgument

from ...dialects.access import reads
from ...dialects.indexing import ZERO, Bound, Digit, Index, Position, Read, flatten, variable
from ...dialects.kernel import KernelOp, Space, is_odd_row
from ...dialects.literals import Scalar
from ...dialects.ops import Op, Value, primitive_of, producer, type_of, types_of
from ...dialects.primitives import Cast, Concat, Constant, Iota, Pick, Pointwise, Random, SumRows, TakeRows
from ...sharding.costs import CostModel
from ...sharding.sizes import Shape, Size
from ..naming import Namer, comment
from . import expressions
from .expressions import TYPES, Term, held_as

# Tiles of odd rows start at the multiple of this many elements before them.
ALIGNMENT = 16

Bounds = tuple[Bound, ...]
# A value at a position, needed only where the bounds hold.
Request = tuple[Value, Position, Bounds]


class Pointer(NamedTuple):
    """A pointer that a kernel takes: the `index`th "operand", "result" or buffer of "partials"."""

    kind: str
    index: int  # pyright: ignore[reportIncompatibleMethodOverride]


class Body:
    """The lines of one kernel, in which each value is computed once for each position.

    The kernel takes only the arguments that it uses.
    """

    def __init__(self, kernel: KernelOp, operand_names: Sequence[str], costs: CostModel) -> None:
        self.kernel, self._operand_names, self._costs = kernel, operand_names, costs
        self.namer = Namer()
        for name in "row column element first start tile split ROWS COLUMNS INDEX STAGES".split():
            self.namer.fresh(name)
        self.tensors: dict[Pointer, str] = {}
        self.sizes: dict[Size, str] = {}
        self.streams: dict[int, str] = {}
        self.lines: list[str] = []
        self.constants = ["ROWS", "COLUMNS", "INDEX"]
        # The loop variables' extents, and those of them whose tiles can reach past the end.
        self.extents: dict[str, Size] = {}
        self.masked: set[str] = set()
        # The space that is being walked, if its tiles are skewed.
        self.skewed: Space | None = None
        # Whether some load runs down the rows of the tile.
        self.reads_transposed = False
        # What a schedule has computed for the reductions.
        self.reduced: dict[Value, Term] = {}
        self._terms: dict[Request, Term] = {}
        self._names: dict[str, Term] = {}
        # Indices that were loaded, with the loop variables that they depend on.
        self._labels: dict[str, frozenset[str]] = {}
        self._indent = ""
        self._outside: list[str] | None = None
        self._last_comment = ""

    def line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    @contextmanager
    def block(self, header: str, hoisting: bool = False) -> Iterator[None]:
        """Indent the lines under `header`. With `hoisting`, what all columns share goes before it."""
        before, self.lines, indent = self.lines, [], self._indent
        terms, names = dict(self._terms), dict(self._names)
        self._outside, self._indent = before if hoisting else None, indent + "    "
        yield
        self.lines, self._indent, self._outside = [*before, indent + header, *self.lines], indent, None
        if hoisting:
            terms = {key: term for key, term in self._terms.items() if "column" not in term.variables}
            names = {key: term for key, term in self._names.items() if "column" not in term.variables}
        self._terms, self._names = terms, names

    def pipelined(self, steps: str) -> str:
        """The header of a loop that loads ahead, so that memory is busy while the threads share a sum."""
        self.constants[3:] = ["STAGES"]
        return f"for start in tl.range({steps}, num_stages=STAGES):"

    def define(self, wish: str, text: str, variables: frozenset[str], op: Op | None = None) -> Term:
        if text not in self._names:
            term = self._names[text] = Term(self.namer.fresh(wish), variables)
            # Layers differ only in their modules' names, so without those they share one kernel.
            note = comment(op.origin._replace(module="")) if op else self._last_comment
            line = f"{term.text} = {text}{note if note != self._last_comment else ''}"
            self._last_comment = note
            if self._outside is not None and "column" not in variables:
                self._outside.append(self._indent[4:] + line)
            else:
                self.line(line)
        return self._names[text]

    def tensor(self, kind: str, index: int) -> str:
        if (key := Pointer(kind, index)) not in self.tensors:
            wishes = {"result": f"out{index}", "partials": f"partials{index}"}
            self.tensors[key] = self.namer.fresh(wishes.get(kind) or self._operand_names[index])
        return self.tensors[key]

    def strides(self, port: int) -> list[str]:
        name, rank = self.tensor("operand", port), type_of(self.kernel.operands[port]).rank
        return [f"{name}__s{dim}" for dim in range(rank)]

    def size(self, size: Size) -> str:
        if not isinstance(size, int) and size not in self.sizes:
            self.sizes[size] = self.namer.fresh(f"n{len(self.sizes)}")
        return str(size) if isinstance(size, int) else self.sizes[size]

    def should_skew(self, space: Space) -> bool:
        typical = self._costs.estimate(space.columns)
        step = 8 if isinstance(space.columns, int) else ALIGNMENT
        counts = [tensor.numel for tensor in types_of([*self.kernel.operands, *self.kernel.results])]
        return is_odd_row(typical, step) and space.rows != 1 and space.count("element") in counts

    def skewed_columns(self, space: Space, start: str) -> None:
        """Define the columns so that loads take whole aligned vectors, even into the next row."""
        self.skewed, columns, step = space, self.size(space.columns), ALIGNMENT
        self.line(f"first = row * {columns}")
        self.line(f"element = first // {step} * {step} + {start} + tl.arange(0, COLUMNS)[None, :]")
        end = f"(first + {columns} + {step - 1}) // {step} * {step}"
        self.line(f"element_mask = (element < {end}) & (element < {self.size(space.count('element'))})")
        self.line("column = element - first")
        self.line(f"column_mask = (column >= 0) & (column < {columns})")

    def _variables(self, index: Index) -> frozenset[str]:
        return frozenset().union(*(self._labels.get(name, [name]) for name in index.variables))

    def _digit(self, digit: Digit) -> str:
        base, step, extent = digit
        text = base if isinstance(base, str) else self._enclosed(base)
        text += f" // {self.size(step)}" if step != 1 else ""
        is_top = isinstance(base, str) and step * extent == self.extents[base]
        return text if is_top else f"{text} % {self.size(extent)}"

    def index(self, index: Index) -> str:
        terms = [self._digit(d) + (f" * {self.size(w)}" if w != 1 else "") for d, w in index.terms]
        if not terms:
            return f"tl.cast({self.size(index.offset)}, INDEX)"
        if index.offset != 0:
            terms.append(self.size(index.offset))
        return " + ".join(terms).replace("+ -", "- ")

    def _enclosed(self, index: Index) -> str:
        text = self.index(index)
        return text if text.isidentifier() or not index.terms else f"({text})"

    def _condition(self, bounds: Bounds) -> list[Term]:
        return [
            self.define(
                "within",
                f"{self.index(index)} {'>=' if is_lower else '<'} {self.size(limit)}",
                self._variables(index),
            )
            for index, limit, is_lower in bounds
        ]

    def mask(self, variables: frozenset[str] | set[str], conditions: Sequence[Term] = ()) -> str:
        """The mask argument of a load or a store, with its comma."""
        masks = [f"{name}_mask" for name in sorted(self.masked & variables, reverse=True)]
        masks += dict.fromkeys(term.text for term in conditions)
        return f", {' & '.join(masks)}" if masks else ""

    def value(self, value: Value, position: Position, where: Bounds = ()) -> Term:
        """The term for a value at a position. It keeps its own stack, which may outgrow Python's."""
        pending: list[Request] = [(value, position, where)]
        while pending:
            request = current, at, bounds = pending[-1]
            if current in self.reduced:
                self._terms[request] = self.reduced[current]
            elif request not in self._terms and isinstance(current, BlockArgument):
                self._terms[request] = self._load(current, at, bounds)
            elif request not in self._terms and isinstance(pick := primitive_of(current), Pick):
                self._terms[request] = self._pick(producer(current), pick, at, bounds)
            elif request not in self._terms and isinstance(primitive_of(current), TakeRows | SumRows):
                self._terms[request] = self._rows(producer(current), at, bounds)
            elif request not in self._terms:
                operands = producer(current).operands
                needed = {r: (operands[r.port], r.position, bounds + r.bounds) for r in reads(current, at)}
                if missing := [other for other in needed.values() if other not in self._terms]:
                    pending += reversed(missing)
                    continue
                found = {read: self._terms[other] for read, other in needed.items()}
                self._terms[request] = self._compute(current, at, found)
            pending.pop()
        return self._terms[value, position, where]

    def _load(self, value: BlockArgument, position: Position, bounds: Bounds) -> Term:
        tensor, name = type_of(value), self.tensor("operand", value.index)
        is_strided = value.index in self.kernel.info.strided
        offset = flatten(position, tensor.shape)
        if self.skewed and not is_strided and not bounds and offset == self.skewed.index("element"):
            load = expressions.loaded(f"tl.load({name} + element, element_mask)", tensor.dtype)
            return self.define(f"{name}_value", load, offset.variables)
        is_down = any(digit[:2] == ("row", 1) and weight == 1 for digit, weight in offset.terms)
        self.reads_transposed |= is_down and "column" in offset.variables and not is_strided
        if is_strided:
            steps = [(i, stride) for i, stride in zip(position, self.strides(value.index)) if i != Index()]
        else:
            steps = [] if offset == Index() else [(offset, "")]
        variables = frozenset().union(*(self._variables(index) for index, _ in steps))
        text = " + ".join(
            self._enclosed(index) + (f" * {stride}" if stride else "") for index, stride in steps
        )
        address = name + (f" + ({text})" if len(steps) > 1 else f" + {text}" if steps else "")
        # A bound on other variables cannot make this address invalid.
        needed = tuple(b for b in bounds if not (own := self._variables(b.index)) or own & variables)
        if self._stops_short_of_rows(tensor.shape, position, needed):
            # The row's own end is a mask that lets whole vectors through. What lies before it is harmless.
            column = position[-1]
            needed = (*(b for b in needed if b.index != column), Bound(column, tensor.shape[-1], False))
            conditions, masked = self._condition(needed), variables - {"column"}
        else:
            conditions, masked = self._condition(needed), variables
        load = f"tl.load({address}{self.mask(masked, conditions)})"
        variables = variables.union(*(term.variables for term in conditions))
        return self.define(f"{name}_value", expressions.loaded(load, tensor.dtype), variables)

    def _stops_short_of_rows(self, shape: Shape, position: Position, bounds: Bounds) -> bool:
        """Whether the columns run along the tensor's rows, and leave out only their padding."""
        columns = self.extents.get("column")
        if self.skewed or columns is None or not position or position[-1] != variable("column", columns):
            return False
        if any("column" in self._variables(index) for index in position[:-1]):
            return False
        ends = [columns, *(bound.limit for bound in bounds if bound.index == position[-1])]
        length = self._costs.estimate(shape[-1])
        return length % ALIGNMENT == 0 and any(
            0 < length - self._costs.estimate(end) < ALIGNMENT for end in ends
        )

    def _compute(self, value: Value, position: Position, found: Mapping[Read, Term]) -> Term:
        op, dtype, terms = producer(value), type_of(value).dtype, list(found.values())
        variables = frozenset().union(*(term.variables for term in terms))
        match op.primitive:
            case Constant(value=Scalar() as scalar):
                return expressions.number(scalar.value.real, dtype)
            case Constant(value=int() as integer):
                return expressions.number(integer, dtype)
            case Constant(value=size):
                assert not isinstance(size, Scalar)
                text = expressions.rounded(f"tl.cast({self.size(size)}, {TYPES[held_as(dtype)]})", dtype)
            case Iota(start=start):
                index = position[0].moved(start)
                text, variables = f"{self._enclosed(index)}.to(tl.int64)", self._variables(index)
            case Pointwise(kind):
                text = expressions.pointwise(kind, terms, type_of(op.operands[-1]).dtype)
            case Cast():
                text = expressions.cast(terms[0], type_of(op.operands[0]).dtype, dtype)
            case Random(stream):
                if stream not in self.streams:
                    self.streams[stream] = self.namer.fresh(f"stream{len(self.streams)}")
                positions, seed = (expressions.typed(term, "i64") for term in terms)
                text = f"fn.uniform({positions}, {seed}, {self.streams[stream]})"
            case Concat():
                return self._joined(op, found, dtype)
            case _:
                return terms[0]
        if text.isidentifier():
            return terms[0]
        return self.define(op.primitive.name, text, variables, op)

    def _pick(self, op: Op, pick: Pick, position: Position, bounds: Bounds) -> Term:
        logits, labels = op.operands
        count, label = type_of(logits).shape[1], self.value(labels, position, bounds)
        text, variables = expressions.typed(label, "i64"), label.variables
        local = f"({text} - {self.size(pick.start)})" if pick.start != 0 else text
        tests = f"({local} >= 0) & ({local} < {self.size(count)}) & ({text} != {pick.ignore})"
        is_here = self.define("is_here", tests, variables, op)
        safe = self.define("label", f"tl.where({is_here.text}, {local}, 0).to(INDEX)", variables, op).text
        self._labels[safe], self.extents[safe] = variables, count
        index = variable(safe, count)
        if not isinstance(count, int):
            # An empty shard does not even have an element 0.
            bounds = (*bounds, Bound(index, count, False))
        logit = self.value(logits, (*position, index), bounds)
        dtype = type_of(logits).dtype
        text = expressions.pointwise("where", [is_here, logit, expressions.number(0, dtype)], dtype)
        return self.define("pick", text, variables | logit.variables, op)

    def _rows(self, op: Op, position: Position, bounds: Bounds) -> Term:
        """A row at a place that is loaded, or the sum of several."""
        (rows, places), dtype = op.operands, type_of(op.results[0]).dtype
        count, slots = type_of(rows).shape[0], type_of(places).shape[1:]
        terms: list[Term] = []
        for slot in range(cast(int, slots[0])) if slots else [None]:
            at = position[:1] if slot is None else (position[0], ZERO.moved(slot))
            place = self.value(places, at, bounds)
            text = f"tl.cast({expressions.typed(place, 'i64')}, INDEX)"
            name = self.define("place", text, place.variables, op).text
            self._labels[name], self.extents[name] = place.variables, count
            # Its extent is unknown here, so that a single row is no broadcast and still has bounds.
            index = variable(name, count) if count != 1 else Index(((Digit(name, 1, 1), 1),))
            # Lanes past the end of the tile have loaded anything.
            within = Bound(index, 0, True), Bound(index, count, False)
            term = self.value(rows, (index if count != 1 else ZERO, *position[1:]), bounds + within)
            if slot is not None:
                choices = [self._condition(within[:1])[0], term, expressions.number(0, dtype)]
                text = expressions.pointwise("where", choices, dtype)
                term = self.define("slot", text, place.variables | term.variables, op)
            terms.append(term)
        if len(terms) == 1:
            return terms[0]
        total = expressions.rounded(" + ".join(term.text for term in terms), dtype)
        return self.define("sum_rows", total, frozenset().union(*(term.variables for term in terms)), op)

    def _joined(self, op: Op, pieces: Mapping[Read, Term], dtype: str) -> Term:
        """The first piece that ends after the position."""
        *others, (_, joined) = pieces.items()
        for read, term in reversed(others):
            before_end = self._condition(tuple(bound for bound in read.bounds if not bound.is_lower))
            if not before_end:
                joined = term
                continue
            text = expressions.pointwise("where", [before_end[0], term, joined], dtype)
            joined = self.define(
                "concat", text, before_end[0].variables | term.variables | joined.variables, op
            )
        return joined

    def store(self, result: int, term: Term, offset: str, variables: set[str]) -> None:
        dtype = type_of(self.kernel.results[result]).dtype
        text = expressions.stored(expressions.typed(term, dtype), dtype)
        name = self.tensor("result", result)
        if self.skewed is None or "column" not in variables:
            self.line(f"tl.store({name} + {offset}, {text}{self.mask(variables)})")
            return
        # Whole vectors, and then the few elements at the row's two ends.
        step, end = ALIGNMENT, f"(first + {self.size(self.skewed.columns)})"
        tests = f"(element >= (first + {step - 1}) // {step} * {step}) & (element < {end} // {step} * {step})"
        inside = self.define("whole", tests, frozenset(variables)).text
        self.line(f"tl.store({name} + element, {text}, row_mask & {inside})")
        self.line(f"tl.store({name} + element, {text}, row_mask & column_mask & ({inside} == 0))")

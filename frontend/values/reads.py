"""Answers a program that reads a value, or makes a shape from one, by when that value is known.

One that is known before the graph is computed by the guard. It is a constant until it has changed, and then a
symbol. Any other is a run-time symbol, on which Python may branch only to raise.
"""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor

from ... import patches
from ... import torch_internals as internals
from ...dialects.attributes import Origin
from .. import schemas
from ..errors import EagerError, NeedsSymbols, located, refusal, value_dependence
from ..python.guards import Guard, GuardWriter
from ..symbolic import Symbols
from ..trace import CHECK, AtenCall, Traced, aten, certain_outcome
from ..tracer import Tracer
from . import branches, conversions
from .guard import MAX_OUTCOMES, LineOutcome, ValueGuard
from .late import LateNumbers
from .masks import MaskedOps
from .replay import Replay
from .sources import Known, Sources

# Beyond this many, a list's integers are fixed. Python must be looking at each anyway.
_MAX_SYMBOLS_AT_A_LINE = 64
_SQUEEZES = (aten.squeeze, aten.squeeze_, aten.squeeze_copy)
_EXTREMES = (aten.max.default, aten.min.default, aten.max.dim, aten.min.dim, aten.aminmax.default)
_EXTREMES += (aten.amax.default, aten.amin.default, aten.argmax.default, aten.argmin.default)


class Inputs(Protocol):
    """What a capture tells the reader of its inputs."""

    def input_of(self, value: Traced) -> tuple[int, Tensor]: ...

    def known_of_input(self, value: Traced) -> Known: ...

    def add_precomputed(self, value: Traced, example: Tensor, name: str) -> int:
        """Make `value` an input that the guard computes, and give its index."""
        ...


class ValueReader:
    """The reads of one capture. The check named `failing` fails, so that the program raises its own error."""

    def __init__(
        self, tracer: Tracer, symbols: Symbols, inputs: Inputs, locate: Callable[[], Origin], failing: str
    ) -> None:
        self._tracer, self._symbols, self._inputs, self._locate = tracer, symbols, inputs, locate
        self._sources = Sources(symbols, inputs.known_of_input)
        self._replay = Replay(symbols, self._sources, inputs.input_of)
        self.late = LateNumbers(tracer, symbols, locate)
        self._failing, self.has_failed = failing, False
        # What Python has been told, by the number of the value or the key of the call.
        self._answers: dict[object, Any] = {}
        self._reads: Counter[Origin] = Counter()
        self._changing_groups: dict[str, bool] = {}
        self._checks: Counter[Origin] = Counter()
        self._fixed: dict[Origin, list[Any]] = defaultdict(list)
        self._symbol_origins: dict[Any, Origin] = {}
        self._precomputed: dict[int, Traced] = {}
        self._random_branches = 0
        self._generator_slot: int | None = None
        self._is_watching_decisions = False
        # The frame from which the program was called.
        self.frame: FrameType | None = None
        # If set, it answers a condition whose value is not at hand, and refusals are not raised.
        self.guess: Callable[[], bool] | None = None
        tracer.on_shape = self._on_shape
        tracer.handlers |= MaskedOps(tracer, self._count, self._total).handlers
        tracer.handlers |= {internals.READ_SCALAR: self._on_read, aten.equal.default: self._on_equal}
        tracer.handlers |= {aten.allclose.default: self._on_allclose, aten.unbind.int: self._on_unbind}
        tracer.handlers |= dict.fromkeys(internals.ASSERTIONS, self._on_assertion)
        tracer.handlers |= dict.fromkeys(_EXTREMES, self._on_extreme)

    # Reads

    def _on_read(self, op: Any, tensor: Tensor) -> Any:
        value = self._tracer.read(tensor)
        return outcome if (outcome := certain_outcome(value)) is not None else self._read(value)

    def _on_equal(self, op: Any, left: Tensor, right: Tensor) -> bool:
        return left.shape == right.shape and self._are_all(self._tracer.call(aten.eq.Tensor, left, right))

    def _on_allclose(self, op: Any, *args: Any, **kwargs: Any) -> bool:
        with self._tracer:
            close = internals.decomposed(aten.isclose.default, args, kwargs)
        return self._are_all(close)

    def _are_all(self, flags: Tensor) -> bool:
        return bool(self._read(self._tracer.read(self._tracer.call(aten.all.default, flags))))

    def _read(self, value: Traced, bound: Any = None) -> Any:
        """The number that Python gets for a tensor's one element. A count comes with its upper `bound`."""
        number = self._sources.number(value)
        if number in self._answers:
            return self._answers[number]
        known = self._sources.known(value)
        bound = _bound_of_count(value) if bound is None else bound
        may_be_check = value.dtype == torch.bool and known >= Known.BY_GUESS
        if may_be_check and (truth := self._checked(value, self._passing_truth())) is not None:
            return truth
        if known == Known.AT_RUN_TIME and not value.dtype.is_complex:
            answer = self._late_symbol(value, bound)
        elif known == Known.AT_RUN_TIME:
            raise value_dependence(self._locate())
        else:
            answer = self._read_ahead(value, known, is_count=bound is not None)
        # A backward that fails is traced again, without the calls that this one made.
        if self._tracer.calls is self._tracer.trace.forward or type(answer) in (bool, int):
            self._answers[number] = answer
        return answer

    def _read_ahead(self, value: Traced, known: Known, is_count: bool) -> Any:
        if value.dtype == torch.bool and known == Known.FROM_DRAWS:
            self._note_random_branch()
        if value.dtype == torch.bool and known > Known.FROM_INPUTS and self.guess:
            return self.guess()
        with self._computing(value):
            text, group = self._replay.number(value)
        found = self._replay.value(text)
        if type(found) is bool and self._passing_truth() is (not found):
            self.has_failed = True
        if known == Known.ALWAYS:
            return found
        if type(found) is float and self._may_change(found, group) and self._symbols.wants_symbol():
            return self._late_symbol(value, None)
        return self._integer(text, found, group, is_count) if type(found) is int else self._fix(text, found)

    def _note_random_branch(self) -> None:
        self._random_branches += 1
        if self._random_branches == MAX_OUTCOMES + 1:
            error = refusal(
                "Python branches on many random numbers, which have too many outcomes to compile for each.",
                self._locate(),
                "Use torch.where or a mask.",
            )
            if self.guess is None:
                raise error

    @contextlib.contextmanager
    def _computing(self, *values: Traced) -> Iterator[None]:
        """Draw in the program's order, and make what is drawn an input, so that the graph sees the same."""
        replay, drawn = self._replay, len(self._replay.draws)
        if any(self._sources.known(value) == Known.FROM_DRAWS for value in values):
            self._symbols.history.draws = True
            for call in self._tracer.trace.forward:
                if call.stream is not None and self._is_plain_draw(call) and call.results[0]:
                    replay.name(call.results[0])
        try:
            yield
        except (RuntimeError, IndexError) as error:
            raise self._tracer.eager_error(error) from error
        if replay.draws and self._generator_slot is None:
            state = replay.generator_state
            self._generator_slot = self._inputs.add_precomputed(Traced.like(state), state, "<generator>")
        for call in replay.draws[drawn:]:
            for result in filter(None, call.results):
                self._precompute(result)

    def _is_plain_draw(self, call: AtenCall) -> bool:
        return not call.operands() and self._sources.known_of_call(call) == Known.FROM_DRAWS

    def _precompute(self, value: Traced) -> None:
        if value.call is not None and value not in self._precomputed.values():
            self._add_input(value, self._replay.value(self._replay.name(value)))

    def _add_input(self, value: Traced, example: Tensor) -> None:
        # A derivative gets the inputs of the same name from the call that it repeats.
        phase = "" if self._tracer.calls is self._tracer.trace.forward else " of backward"
        name = f"<value {len(self._precomputed)}{phase}>"
        self._precomputed[self._inputs.add_precomputed(value, example, name)] = value

    def _may_change(self, found: Any, group: str) -> bool:
        """Whether a number has changed, or its `group` has: the list that it is a part of."""
        history, origin = self._symbols.history, self._locate()
        self._reads[origin] += 1
        if group not in self._changing_groups:
            turn = "group", self._reads[origin]
            self._changing_groups[group] = history.note_value(origin, turn, self._replay.value(group))
        is_likely = (self._changing_groups[group] or history.is_dynamic) and found not in (0, 1)
        has_changed = history.note_value(origin, self._reads[origin], found)
        return (has_changed or is_likely) and self._reads[origin] <= _MAX_SYMBOLS_AT_A_LINE

    def _fix(self, text: str, found: Any) -> Any:
        self._replay.require(text, found)
        self._fixed[self._locate()].append(found)
        return found

    def _integer(self, text: str, found: int, group: str, is_count: bool = False) -> Any:
        """An integer that the guard computes. As for other sizes, counts of 0 and 1 make no symbol."""
        is_likely_to_change = is_count and self._symbols.reach != "changed"
        varies = self._may_change(found, group) or is_likely_to_change
        if not varies or (is_count and found < 2) or not self._symbols.wants_symbol():
            return self._fix(text, found)
        self._watch_decisions()
        number = self._symbols.value(found, is_count)
        self._replay.define(symbol := internals.expression_of(number), text)
        self._symbol_origins[symbol] = self._locate()
        return number

    def _late_symbol(self, value: Traced, bound: Any) -> Any:
        self._prepare_late_symbols()
        number = self.late.symbol_for(value, 1 if bound is None else max(2, self._symbols.hint(bound)))
        if bound is not None:
            internals.assume(self._symbols.env, internals.expression_of(number) >= 0)
        return number

    def _prepare_late_symbols(self) -> None:
        self._symbols.require_late_symbols()
        self._tracer.on_record = self._bind_new_sizes
        self._watch_decisions()

    def _tensor_for_number(self, number: Any) -> Traced | None:
        expression = internals.expression_of(number)
        is_read = self._symbols.is_late(expression) or self.has_read_symbols(expression)
        is_no_size = self.late.is_from_scalars(expression) or type(number) is not torch.SymInt
        return self.late.traced(expression) if is_read and is_no_size else None

    def has_read_symbols(self, expression: Any) -> bool:
        return not expression.free_symbols.isdisjoint(self._symbol_origins)

    # Shapes

    def _count(self, mask: Tensor) -> Any:
        value = self._tracer.read(mask)
        if (key := ("count", self._sources.number(value))) not in self._answers:
            with self._in_forward(value):
                if self._sources.known(value) < Known.AT_RUN_TIME and self._sources.is_rounded(value):
                    # The graph's kernels might round otherwise, and select another number of rows.
                    with self._computing(value):
                        self._replay.name(value)
                    self._precompute(value)
                count = self.late.apply(aten.count_nonzero.default, torch.int64, value)
                self._answers[key] = self._read(count, bound=mask.numel())
        return self._answers[key]

    def _total(self, counts: Tensor) -> Any:
        value = self._tracer.read(counts)
        if (key := ("total", self._sources.number(value))) not in self._answers:
            with self._in_forward(value):
                total = self.late.apply(aten.sum.default, torch.int64, value)
                self._answers[key] = self._read(total, bound=counts.numel())
        return self._answers[key]

    @contextlib.contextmanager
    def _in_forward(self, value: Traced) -> Iterator[None]:
        """Record into forward, which alone binds sizes. Backward may ask for a count of what forward made."""
        tracer, calls = self._tracer, self._tracer.calls
        if calls is not tracer.trace.forward and self._sources.known(value) == Known.AT_RUN_TIME:
            if value.call not in tracer.trace.forward and value not in tracer.trace.inputs:
                cause = "a shape in backward depends on a tensor's values."
                raise refusal(cause, self._locate(), "Keep the shape fixed, with torch.where or a mask.")
            tracer.calls = tracer.trace.forward
        try:
            yield
        finally:
            tracer.calls = calls

    def _on_shape(self, call: AtenCall, run: Callable[[], Any]) -> Any:
        """The results of any other op whose shapes depend on values. `run` calls its fake kernel."""
        key = self._sources.key(call)
        if key not in self._answers:
            is_late = self._sources.known_of_call(call) == Known.AT_RUN_TIME
            self._answers[key] = self._bind_shapes(call, run) if is_late else self._compute_shapes(call)
        is_single, results = self._answers[key]
        fakes = [self._tracer.fake_of(result) if isinstance(result, Traced) else result for result in results]
        return fakes[0] if is_single else tuple(fakes)

    def _compute_shapes(self, call: AtenCall) -> tuple[bool, list[Any]]:
        with self._computing(*call.operands()):
            names = self._replay.results(call)
        results = []
        for name in names:
            if isinstance(result := self._replay.value(name), Tensor):
                self._tracer.require_dense(result, call.op)
                # Which dimensions depend on values shows only once they change.
                texts = [f"{name}.size({dim})" for dim in range(result.dim())]
                shape = [self._integer(text, size, text) for text, size in zip(texts, result.shape)]
                result = Traced(tuple(shape), (*internals.dense_strides(shape),), result.dtype, result.device)
                self._add_input(result, self._replay.value(name))
                self._replay.bind(result, f"{name}.contiguous()")
            elif result is not None:
                raise value_dependence(self._locate())
            results.append(result)
        return len(internals.schema(call.op).returns) == 1, results

    def _bind_shapes(self, call: AtenCall, run: Callable[[], Any]) -> tuple[bool, list[Any]]:
        self._prepare_late_symbols()
        if self._tracer.calls is not self._tracer.trace.forward:
            raise self._tracer.shape_refusal(call.op)
        with internals.allowing_new_sizes(self._symbols.env):
            returned = run()
        call.results = [None if x is None else Traced.like(x) for x in schemas.flattened(returned)]
        for result in filter(None, call.results):
            result.call = call
        self._bind_new_sizes(call)
        self._tracer.calls.append(call)
        return isinstance(returned, Tensor), call.results

    def _bind_new_sizes(self, call: AtenCall) -> None:
        """Let a call bind the symbols that its fake kernel made, as for a slice at an unknown sign."""
        for index, result in enumerate(filter(None, call.results)):
            for dim, size in enumerate(result.shape):
                if isinstance(size, torch.SymInt) and self._symbols.is_new(symbol := size.node.expr):
                    typical = max([2, *(self._symbols.hint(n) for x in call.operands() for n in x.shape)])
                    call.binds.append((self._symbols.add_late(symbol, typical), index, dim))

    def _on_squeeze(self, op: Any, tensor: Tensor, dims: Any = None) -> Any:
        """Ask about each size in earnest. Torch takes a count not to be 1, which would change the rank."""
        for dim in range(tensor.dim()) if dims is None else schemas.flattened(dims):
            if -tensor.dim() <= dim < tensor.dim():
                bool(tensor.size(dim) == 1)
        return NotImplemented

    def _on_extreme(self, op: Any, tensor: Tensor, dim: Any = None, *_: Any, **options: Any) -> Any:
        """No elements have no extreme, which not all fake kernels check."""
        dims = [] if dim is None else schemas.flattened(dim)
        for index, size in enumerate(tensor.shape):
            is_reduced = not dims or index in dims or index - tensor.dim() in dims
            if is_reduced and not internals.expect_true(size != 0):
                kind = (
                    IndexError if dims or op in (aten.argmax.default, aten.argmin.default) else RuntimeError
                )
                raise kind(f"{op.overloadpacket.__name__}() reduces dimension {index}, which is empty.")
        return NotImplemented

    # Decisions about symbols

    def _watch_decisions(self) -> None:
        if not self._is_watching_decisions:
            self._is_watching_decisions = True
            self._tracer.tensor_for_number = self._tensor_for_number
            internals.watch_decisions(self._symbols.env, self._decide, self._require)
            overloads = [getattr(packet, name) for packet in _SQUEEZES for name in packet.overloads()]
            self._tracer.handlers |= {op: self._on_squeeze for op in overloads if "out" not in str(op)}

    def _on_unbind(self, op: Any, tensor: Tensor, dim: int = 0) -> Any:
        if tensor.dim() > 1 and type(tensor.size(0)) is not int:
            self.restart_with(conversions.needed_here())
        return NotImplemented

    def restart_with(self, needed: list[conversions.Conversion]) -> None:
        """Trace again with these conversions, unless they are in force."""
        if not (known := self._symbols.history.conversions).issuperset(needed):
            known.update(needed)
            raise refusal("a symbol is converted.", self._locate(), "", NeedsSymbols)

    def _is_open(self, expression: Any) -> bool:
        is_late = self._symbols.is_late(expression)
        return is_late and not internals.is_decided(self._symbols.env, expression)

    def _decide(self, node: Any, default: bool | None, usual: Callable[[], Any]) -> Any:
        if default is not None:
            return default if self._symbols.holds_for_large_counts(node.expr, default) else usual()
        with patches.profile_hook(None):
            expression = node.expr
            is_read = self._is_open(expression) or self.has_read_symbols(expression)
            if is_read and not node.is_bool():
                self.restart_with(conversions.needed_here())
            if not self._is_open(expression):
                return usual()
            import sympy

            answer = self.resolve(self.late.traced(expression))
            if type(answer) is not float and all(symbol.is_integer for symbol in expression.free_symbols):
                fact = sympy.Eq(expression, answer) if type(answer) is int else expression
                internals.assume(self._symbols.env, sympy.Not(fact) if answer is False else fact)
            return sympy.sympify(answer)

    def _require(self, condition: Any, usual: Callable[[], bool]) -> bool:
        """What `torch._check` asks for."""
        with patches.profile_hook(None):
            is_ours = not any(map(self._symbols.is_new, condition.free_symbols))
            if is_ours and self._is_open(condition) and not self.expect(self.late.traced(condition)):
                return False
            return usual()

    def expect(self, flag: Traced) -> bool:
        """The truth of a flag, for a caller that raises unless it is set."""
        return self.resolve(flag, None if branches.may_be_caught(self.frame) else True, is_implicit=True)

    def resolve(self, value: Traced, passing: bool | None = None, is_implicit: bool = False) -> Any:
        """The plain number in a tensor, which Python cannot do without."""
        if self._sources.known(value) < Known.AT_RUN_TIME:
            with self._computing(value):
                text = self._replay.number(value)[0]
            return self._fix(text, self._replay.value(text))
        if value.dtype == torch.bool:
            passing = passing if is_implicit else self._passing_truth()
            if (truth := self._checked(value, passing, is_implicit)) is not None:
                return truth
        error = value_dependence(self._locate())
        if self.guess is None:
            raise error
        return self.guess() if value.dtype == torch.bool else 1.0 if value.dtype.is_floating_point else 1

    # Checks

    def _passing_truth(self) -> bool | None:
        truth = branches.passing_truth()
        return None if truth is None or branches.may_be_caught(self.frame) else truth

    def _checked(self, flag: Traced, passing: bool | None, is_implicit: bool = False) -> bool | None:
        """Make the graph check that `flag` is `passing`, and give that. None if it cannot.

        Only forward can be traced again for the program's own error, so backward checks only for torch.
        """
        if (key := (CHECK, self._sources.number(flag))) in self._answers:
            return self._answers[key]
        if passing is None:
            return None
        is_forward = self._tracer.calls is self._tracer.trace.forward
        if not is_forward and not is_implicit:
            return None
        self._checks[origin := self._locate()] += 1
        name = f"{origin.module}:{origin.line}:{self._checks[origin]}"
        if name == self._failing:
            self.has_failed, self._answers[key] = True, not passing
            return not passing
        if is_forward:
            self._answers[key] = passing
        if flag.shape:
            flag = self.late.apply(aten.view.default, torch.bool, flag, [])
        holds = flag if passing else self.late.apply(aten.logical_not.default, torch.bool, flag)
        self._tracer.calls.append(AtenCall(CHECK, [holds, name], [], origin))
        return passing

    def _on_assertion(self, op: Any, tensor: Tensor, message: str = "") -> None:
        if tensor.numel() != 1:
            raise RuntimeError("Boolean value of Tensor with more than one value is ambiguous")
        flag = self._tracer.read(self._tracer.call(aten.ne.Scalar, tensor, 0))
        if not self._checked(flag, True, is_implicit=True):
            cause = message or "Expected Tensor with single nonzero value, but got zero"
            raise EagerError(located(cause, self._locate()))

    # The end

    def finish(self, static: Guard, guards: GuardWriter) -> Guard:
        """The whole guard. What it computes is taken out of the trace."""
        if not self._fixed and not self._symbol_origins and not self._precomputed:
            return static
        compute = self._replay.finish(self._precomputed)
        self._remove_precomputed()
        conditions: dict[Origin, set[str]] = defaultdict(set)
        for condition, symbols in self._symbols.value_assumptions():
            for origin in {self._symbol_origins[s] for s in symbols if s in self._symbol_origins}:
                conditions[origin].add(condition)
        outcomes = {
            origin: LineOutcome(tuple(self._fixed.get(origin, ())), frozenset(conditions.get(origin, ())))
            for origin in (*self._fixed, *conditions)
        }
        return ValueGuard(static, compute, self._generator_slot, outcomes, guards.finish_loosely)

    def _remove_precomputed(self) -> None:
        """Make the calls that gave inputs, and any that repeat their draws, read those inputs."""
        trace, inputs = self._tracer.trace, set(self._precomputed.values())
        drawn = {self._sources.key(call): [*call.results] for call in self._replay.draws}
        streams = {call.stream for call in self._replay.draws}
        for calls in (trace.forward, trace.backward):
            kept = []
            for call in calls:
                if not inputs.isdisjoint(call.results) and (call.stream or len(call.results) == 1):
                    continue
                if call.stream in streams and (first := drawn.get(self._sources.key(call))):
                    pairs = [(old, new) for old, new in zip(first, call.results) if new]
                    kept += [
                        AtenCall(aten.alias_copy.default, [old], [new], call.origin) for old, new in pairs
                    ]
                else:
                    call.results = [x and x.again() if x in inputs else x for x in call.results]
                    kept.append(call)
            calls[:] = kept
        for value in inputs:
            value.call = None


def _bound_of_count(value: Traced) -> Any:
    """The size of a mask, if `value` is the count of what is set in it."""
    packet = value.call and getattr(value.call.op, "overloadpacket", None)
    if value.call is None or value.dtype != torch.int64 or packet not in (aten.count_nonzero, aten.sum):
        return None
    mask = value.call.arguments[0]
    return math.prod(mask.shape) if packet is aten.count_nonzero or mask.dtype == torch.bool else None

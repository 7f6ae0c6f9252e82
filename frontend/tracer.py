"""Records the ATen calls under autograd, and removes mutation as it goes.

The program runs on fake tensors with eager's own strides and aliasing, so `view` fails where it
would in eager. Each tensor is known as a chain of views of a `TracedMemory`. A write makes a new value
of the memory, and views are taken again when they are next read.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import patches
from .. import torch_internals as internals
from ..dialects.attributes import Origin
from ..errors import ShardwrightError
from . import schemas
from .errors import EagerError, EagerIndexError, located, refusal, value_dependence
from .fake_kernels import FAKE_KERNELS, KERNELS_WITH_NEW_SIZES
from .kernel_results import KernelResults
from .trace import AFTER, CAPTURE_SEED, WRITE_VIEW, AtenCall, Trace, Traced, aten

_SAME_VALUE = (aten.detach.default, aten.alias.default)
_COLLECTIVE = (
    "forward calls the collective {}, and only the plan may decide what is sent.",
    'Write the code for one device, and pass batch="global" for what spans the ranks\' batches.',
)
_REFUSED = {
    "higher_order": (
        "{} takes functions as operands, which a graph cannot hold.",
        "Use ordinary ops, such as torch.where or scaled_dot_product_attention with a mask.",
    ),
    "c10d": _COLLECTIVE,
    "_c10d_functional": _COLLECTIVE,
}
# The ops that are imported alike if this many of their first arguments are tensors in place of numbers.
_TAKE_TENSORS_FOR_NUMBERS = {
    **dict.fromkeys((aten.add, aten.sub, aten.rsub, aten.mul, aten.pow, aten.clamp_min, aten.clamp_max), 2),
    **dict.fromkeys((aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge), 2),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar, aten.full, aten.full_like, aten.fill), 2),
    **dict.fromkeys((aten.clamp, aten.masked_fill, aten.new_full), 3),
    aten.scalar_tensor: 1,
}


class _ShapeFromValues(Exception):
    """A fake kernel has found that a result's shape depends on values."""


@dataclass(eq=False)
class TracedMemory:
    """The memory that a tensor and its views share, with its present value."""

    value: Traced
    root: torch.Tensor
    # Which of the trace's inputs it is, if any.
    input: int | None = None
    writes: int = 0


class ViewStep(NamedTuple):
    """The call that took a view, and which of its results the view is."""

    call: AtenCall
    index: int


@dataclass(eq=False)
class Alias:
    """A tensor as `views` of a memory. `value` is what it held after that memory's first `writes`."""

    tensor: torch.Tensor
    memory: TracedMemory
    views: tuple[ViewStep, ...]
    value: Traced
    writes: int
    storage: int


def draw_stream(generator: torch.Generator | None = None) -> int:
    """The next random stream, from torch's own generator by default. It must be called outside tracing."""
    return int(torch.randint(1 << 62, (), device="cpu", generator=generator))


def _aligned_sizes(func: Any, given: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Pairs of sizes that count the same rows of logits and of labels. An op is split only by equal ones."""
    if func is aten.nll_loss_forward.default:
        return [*zip(given[0].shape[:-1], given[1].shape)]
    if func is not aten.gather.default:
        return []
    source, dim, index = given[:3]
    return [pair for at, pair in enumerate(zip(source.shape, index.shape)) if at != dim % source.dim()]


class Tracer(internals.TorchDispatchMode):
    """The dispatch mode that records a `Trace`.

    `locate` gives the running line, and `on_real_tensor` the fake for a real tensor that turns up.
    """

    # Higher-order ops must get here, to be refused.
    supports_higher_order_operators = True

    def __init__(
        self, locate: Callable[[], Origin], on_real_tensor: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        super().__init__()
        self.trace = Trace()
        self.calls = self.trace.forward
        self.input_memories: list[TracedMemory] = []
        self.addressed_inputs: set[int] = set()
        self.write_origins: dict[TracedMemory, Origin] = {}
        self._locate, self._on_real_tensor = locate, on_real_tensor
        self._aliases: dict[int, Alias] = {}
        self._forward_origins: dict[int, Origin] = {}
        self._origin = Origin()
        self._paused = False
        # How many ops were not just recorded: reads of values, and those of a backward inside forward.
        self.irregularities = 0
        self._results = KernelResults()
        # A handler takes an op and its arguments. It gives the result, or NotImplemented for the usual way.
        self.handlers: dict[Any, Callable[..., Any]] = {}
        # It takes a call whose shapes depend on values, and its fake kernel, and gives its results.
        self.on_shape: Callable[[AtenCall, Callable[[], Any]], Any] | None = None
        self.on_aligned_sizes: Callable[[Any, Any], None] = lambda left, right: None
        self.on_record: Callable[[AtenCall], None] | None = None
        # If set, it gives the tensor that holds a symbolic number, if one does.
        self.tensor_for_number: Callable[[Any], Traced | None] | None = None
        # If set, it gives the result of an op that would be refused for depending on values.
        self.guess: Callable[[Any, Any, Any], Any] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keep torch from importing Dynamo, which takes longer than most captures."""
        return False

    @contextmanager
    def paused(self) -> Iterator[None]:
        was, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was

    def add_input(self, tensor: torch.Tensor) -> None:
        memory = self.add_memory(tensor)
        memory.input = len(self.trace.inputs)
        self.trace.inputs.append(memory.value)
        self.input_memories.append(memory)

    def add_memory(self, tensor: torch.Tensor, value: Traced | None = None) -> TracedMemory:
        memory = TracedMemory(value or Traced.like(tensor), tensor)
        self._bind(tensor, memory, (), memory.value)
        return memory

    def fake_of(self, value: Traced) -> torch.Tensor:
        """A new tensor that holds `value`."""
        with self.paused():
            tensor = torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device=value.device)
        self.add_memory(tensor, value)
        return tensor

    def _bind(
        self, tensor: torch.Tensor, memory: TracedMemory, views: tuple[ViewStep, ...], value: Traced
    ) -> None:
        storage = internals.storage_id(tensor)
        self._aliases[id(tensor)] = Alias(tensor, memory, views, value, memory.writes, storage)

    def tensors(self) -> list[torch.Tensor]:
        """All that it knows, oldest first."""
        return [alias.tensor for alias in self._aliases.values()]

    def knows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._aliases

    def alias(self, tensor: torch.Tensor) -> Alias:
        if not isinstance(tensor, internals.FakeTensor):
            tensor = self._on_real_tensor(tensor)
        alias = self._aliases.get(id(tensor))
        if alias is None or alias.storage != internals.storage_id(tensor):
            raise refusal(
                "a tensor was given other memory, as by assigning to its .data, and that cannot be replayed.",
                self._locate(),
                "Write into it with .copy_() under torch.no_grad().",
            )
        return alias

    def read(self, tensor: torch.Tensor) -> Traced:
        alias = self.alias(tensor)
        if alias.writes != alias.memory.writes:
            alias.value, alias.writes = self._viewed(alias.memory, alias.views)[-1], alias.memory.writes
        return alias.value

    def _viewed(self, memory: TracedMemory, views: tuple[ViewStep, ...]) -> list[Traced]:
        values = [memory.value]
        for call, index in views:
            results = [result and result.again() for result in call.results]
            self._record(call.op, [values[-1], *call.arguments[1:]], results)
            values.append(results[index] or values[-1])
        return values

    def _write(self, tensor: torch.Tensor, value: Traced) -> None:
        alias = self.alias(tensor)
        memory, new = alias.memory, value
        for base, view in zip(self._viewed(memory, alias.views[:-1])[::-1], alias.views[::-1]):
            self._record(WRITE_VIEW, [base, new, *view], [new := base.again()])
        memory.value, memory.writes = new, memory.writes + 1
        alias.value, alias.writes = value, memory.writes
        self.write_origins[memory] = self._origin

    def _record(
        self, op: Any, arguments: list[Any], results: list[Traced | None], **details: Any
    ) -> AtenCall:
        self.calls.append(AtenCall(op, arguments, results, self._origin, **details))
        if self.on_record is not None:
            self.on_record(self.calls[-1])
        return self.calls[-1]

    def after(self, tensor: torch.Tensor, gradients: list[torch.Tensor]) -> torch.Tensor:
        """A copy of `tensor` that exists only if one of `gradients` does."""
        with self.paused():
            copy = torch.empty_like(tensor)
        value = Traced.like(copy)
        self._record(AFTER, [self.read(tensor), [self.read(gradient) for gradient in gradients]], [value])
        self.add_memory(copy, value)
        return copy

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is internals.DEVICE_OF and type(args[0]) is internals.FakeTensor:
            return internals.device_of_fake(args[0])
        kwargs = kwargs or {}
        if self._paused or func.namespace == "prim" or func.namespace == "profiler":
            return func(*args, **kwargs)
        # The profile hook is there to see the user's code, and it would slow torch's own.
        with patches.profile_hook(None):
            self._origin = self._current_origin(args)
            return self.call(func, *args, **kwargs)

    def call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run and record an op, below autograd."""
        if handler := self.handlers.get(func):
            with self._raising_as_eager():
                if (result := handler(func, *args, **kwargs)) is not NotImplemented:
                    self.irregularities += 1
                    return result
        try:
            return self._dispatch(func, args, kwargs)
        except _ShapeFromValues:
            self.irregularities += 1
            return self._dispatch_dynamic(func, args, kwargs)

    def _dispatch_dynamic(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = schemas.map_tensors(lambda tensor: self.alias(tensor).tensor, (args, kwargs))
        given = schemas.in_order(func, args, kwargs)
        is_pure = not schemas.info_of(func).written and not schemas.draws_random_numbers(func, given)
        if self.on_shape is not None and is_pure:
            call = AtenCall(func, [self._frozen(argument, func) for argument in given], [], self._origin)
            with suppress(_ShapeFromValues):
                return self.on_shape(call, lambda: self._run(func, args, kwargs, is_dynamic=True))
        refused = self.shape_refusal(func)
        if self.guess is None or not is_pure:
            raise refused from None
        returned = self.guess(func, args, kwargs)
        tensors = schemas.flattened(returned)
        results = [self.add_memory(tensor).value for tensor in tensors]
        self._record(func, [self._frozen(argument, func) for argument in given], [*results])
        return returned

    def shape_refusal(self, func: Any) -> ShardwrightError:
        cause = f"the shape that {func} returns depends on a tensor's values."
        return refusal(cause, self._origin, "Keep the shape fixed, with torch.where or a mask.")

    def eager_error(self, error: Exception) -> EagerError:
        kind = EagerIndexError if isinstance(error, IndexError) else EagerError
        return kind(located(str(error), self._origin))

    @contextmanager
    def _raising_as_eager(self) -> Iterator[None]:
        try:
            yield
        except ShardwrightError:
            raise
        except (RuntimeError, IndexError) as error:
            raise self.eager_error(error) from error

    def note_node_origin(self, origin: Origin) -> None:
        """Give the ops of the newest autograd node's backward this origin, unless they have one."""
        self._forward_origins.setdefault(internals.last_autograd_node(), origin)

    def _current_origin(self, args: Any) -> Origin:
        node = internals.running_autograd_node()
        if self.calls is self.trace.forward or node is None:
            self.irregularities += node is not None
            self.note_node_origin(origin := self._locate())
            return origin
        origin = self._locate() if torch.is_grad_enabled() else Origin()
        if origin.module or node in self._forward_origins:
            return origin if origin.module else self._forward_origins[node]
        # A leaf's node has no line of its own, and takes that of its gradient.
        alias = self._aliases.get(id(args[0])) if args else None
        return alias.value.call.origin if alias and alias.value.call else self._origin

    def _run(self, func: Any, args: Any, kwargs: Any, is_dynamic: bool = False) -> Any:
        kernel: Any = (KERNELS_WITH_NEW_SIZES if is_dynamic else FAKE_KERNELS).get(func, func)
        try:
            return self._results.call(func, kernel, args, kwargs)
        except ShardwrightError:
            raise
        except internals.SHAPE_DEPENDENT:
            raise _ShapeFromValues from None
        except internals.VALUE_DEPENDENT:
            refused = value_dependence(self._origin)
            if self.guess is None:
                raise refused from None
            return self.guess(func, args, kwargs)
        except (*internals.NO_FAKE_KERNEL, NotImplementedError) as error:
            cause = f"{func} cannot be traced: {str(error).partition(chr(10))[0]}"
            raise refusal(cause, self._origin, "Give it a kernel with torch.library.register_fake.") from None
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise self.eager_error(error) from error

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace in _REFUSED:
            cause, remedy = _REFUSED[func.namespace]
            raise refusal(cause.format(func), self._origin, remedy)
        if func in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            return self._literal(func, args[0])
        info = schemas.info_of(func)
        if info.only_inspects:
            return self._run(func, args, kwargs)
        args, kwargs = schemas.map_tensors(lambda tensor: self.alias(tensor).tensor, (args, kwargs))
        given = schemas.in_order(func, args, kwargs)
        for sizes in _aligned_sizes(func, given):
            self.on_aligned_sizes(*sizes)
        held = self._with_tensors_for_numbers(func, given) if self.tensor_for_number else given
        arguments = [self._frozen(argument, func) for argument in held]
        written = schemas.written_tensors(func, given)
        if info.changes_metadata:
            return self._restride(func, args, kwargs, arguments)
        if written and info.functional is not None:
            return self._write_functionally(func, args, kwargs, given, arguments, written)
        mutates = list(map(self.read, written))
        returned = self._run(func, args, kwargs)
        flat = schemas.flattened(returned)
        fresh = [None if any(item is w for w in written) else self.require_dense(item, func) for item in flat]
        if func in _SAME_VALUE:
            source = self.alias(given[0])
            self._bind(returned, source.memory, source.views, arguments[0])
            return returned
        results = [
            *(None if item is None else Traced.like(item) for item in fresh),
            *map(Traced.like, written),
        ]
        call = self._record(func, arguments, results, mutates=mutates, **self._randomness(func, given))
        for index, (tensor, value) in enumerate(zip(fresh, results)):
            if tensor is not None and info.is_view:
                self._bind_view(tensor, given[0], ViewStep(call, index))
            elif tensor is not None:
                self.add_memory(tensor, value)
        for tensor, old, new in zip(written, mutates, filter(None, results[len(flat) :])):
            self._overwrite(tensor, old, new)
        return returned

    def _literal(self, func: Any, tensor: torch.Tensor) -> torch.Tensor:
        """Record a `torch.tensor(...)` in the program. Each call gets a copy, as it may write to it."""
        fake = func(tensor)
        if id(fake) not in self._aliases:
            value = Traced.like(fake)
            if tensor.dim() == 0 and not tensor.is_complex():
                with internals.real_tensors():
                    self._record(aten.fill.Scalar, [None, tensor.item()], [value])
            else:
                self._record(aten.clone.default, [self.read(tensor), None], [value])
            self.add_memory(fake, value)
        return fake

    def _with_tensors_for_numbers(self, func: Any, given: list[Any]) -> list[Any]:
        """The arguments, with each number that was read from a tensor as that tensor, where one will do."""
        func, table = schemas.info_of(func).functional or func, _TAKE_TENSORS_FOR_NUMBERS
        count = table.get(func) or table.get(func.overloadpacket, 0)
        return [
            next(filter(None, [self.tensor_for_number and self.tensor_for_number(argument)]), argument)
            if index < count and type(argument) in (torch.SymInt, torch.SymFloat, torch.SymBool)
            else argument
            for index, argument in enumerate(given)
        ]

    def require_dense(self, item: object, func: Any) -> torch.Tensor | None:
        if not isinstance(item, torch.Tensor):
            return None
        if item.layout != torch.strided or item.is_nested or item.is_quantized:
            raise refusal(f"{func} makes a tensor that is not dense.", self._origin, "Use dense tensors.")
        return item

    def _frozen(self, argument: object, func: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return self.read(argument)
        if isinstance(argument, Traced):
            return argument
        if isinstance(argument, list | tuple):
            return [self._frozen(item, func) for item in argument]
        if isinstance(argument, torch.SymFloat | torch.SymBool):
            return float(argument) if isinstance(argument, torch.SymFloat) else bool(argument)
        if isinstance(argument, torch.Generator):
            cause = f"{func} draws from a torch.Generator of its own, which a compiled step cannot advance."
            raise refusal(
                cause, self._origin, "Drop the generator argument, and seed with torch.manual_seed."
            )
        if not isinstance(argument, schemas.LITERAL_TYPES):
            cause = f"{func} takes a {type(argument).__name__}, which a graph cannot hold."
            raise refusal(cause, self._origin, "Move the call out of the compiled module.")
        return argument

    def _randomness(self, func: Any, given: list[Any]) -> dict[str, Any]:
        """The fields that say what a random op draws, or none for another op.

        Streams come from torch's generator, which checkpointing rewinds, so a mask repeats.
        """
        if not schemas.draws_random_numbers(func, given):
            return {}
        with internals.real_tensors():
            seed = torch.initial_seed()
            just_seeded = torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state())
            stream = draw_stream()
        is_seeded = seed != CAPTURE_SEED
        return {"stream": seed % (1 << 63) if is_seeded and just_seeded else stream, "is_seeded": is_seeded}

    def _bind_view(self, tensor: torch.Tensor, base: torch.Tensor, view: ViewStep) -> None:
        source, call = self.alias(base), view.call
        views = (*source.views, view)
        if call.op is aten.as_strided.default:
            # It addresses the memory, whatever view it was taken from.
            if call.arguments[3] is not None and source.memory.input is not None:
                self.addressed_inputs.add(source.memory.input)
            call.arguments[0], call.arguments[3] = source.memory.value, tensor.storage_offset()
            views = (view,)
        self._bind(tensor, source.memory, views, call.results[view.index] or source.value)

    def _restride(self, func: Any, args: Any, kwargs: Any, arguments: list[Any]) -> torch.Tensor:
        """Record an op such as `squeeze_`: the tensor becomes a view of what it was."""
        tensor, view = args[0], schemas.info_of(func).functional
        alias = self.alias(tensor)
        if view is None or (alias.memory.input is not None and alias.memory.root is tensor):
            cause = f"{func} changes a tensor's shape in place, and that cannot be replayed."
            raise refusal(cause, self._origin, "Use the form without the underscore, or reshape.")
        with torch.no_grad():
            before = aten.alias.default(tensor)
        self._bind(before, alias.memory, alias.views, arguments[0])
        if alias.memory.root is tensor:
            alias.memory.root = before
        self._run(func, args, kwargs)
        self._bind_view(tensor, before, ViewStep(self._record(view, arguments, [Traced.like(tensor)]), 0))
        return tensor

    def _write_functionally(
        self,
        func: Any,
        args: Any,
        kwargs: Any,
        given: list[Any],
        arguments: list[Any],
        written: list[torch.Tensor],
    ) -> Any:
        info, olds = schemas.info_of(func), list(map(self.read, written))
        # The two forms take the same arguments, but need not have the same defaults.
        names = [argument.name for argument in internals.schema(info.functional).arguments[len(args) :]]
        pure = {name: value for name, value in zip(names, given[len(args) :]) if value is not schemas.DEFAULT}
        results = [Traced.like(item) for item in schemas.flattened(self._run(info.functional, args, pure))]
        returned = self._run(func, args, kwargs)
        count = len(arguments) - len(info.out_names)
        self._record(info.functional, arguments[:count], [*results], **self._randomness(func, given))
        for tensor, old, result in zip(written, olds, results, strict=True):
            self._record(aten.copy.default, [None, result, False], [new := Traced.like(tensor)])
            self._overwrite(tensor, old, new)
        return returned

    def _overwrite(self, tensor: torch.Tensor, old: Traced, new: Traced) -> None:
        if old.shape == new.shape:
            self._write(tensor, new)
        elif self.alias(tensor).memory.input is None:
            self.add_memory(tensor, new)
        else:
            raise refusal("an input is resized in place.", self._origin, "Pass it in the right shape.")

"""`check`: runs all ranks in one process, and compares them with eager."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ..dialects.ops import Op, Value, types_of
from ..dialects.primitives import Attention, Backward
from ..dialects.primitives.boundary import Boundary
from ..errors import MismatchError, ShardingError, UnsupportedError
from ..frontend.errors import UntraceableError
from ..passes.propagate.relayout import is_derived
from ..runtime.tensors.dtensors import layout_of
from .check_parts import Call, PartPlanner, for_each_compiled_call
from .driver.compilation import Compilation
from .driver.compiled import Compiled, example_draws
from .entry import require_callable
from .explain import dry_compilation
from .plans import PlanItem
from .settings import split_inputs
from .simulation import Simulation, run_primitive, run_whole

# Sums are taken in another order, so results differ by a few roundings of the largest element.
_TOLERANCE = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_SEED = 0x5EED
# Plans a call of a copy of a module: as the user asked, or alone on one device.
_Planner = Callable[[Any, Call, bool], Compilation]


def difference(actual: Tensor, expected: Tensor, tolerance: float = 0.0, scale: float = 0.0) -> str | None:
    """How two tensors differ by more than rounding, if they do."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return (
            f"it is {actual.dtype}{list(actual.shape)} and should be {expected.dtype}{list(expected.shape)}"
        )
    if not expected.is_floating_point() and not expected.is_complex():
        return None if torch.equal(actual, expected) else f"{int((actual != expected).sum())} elements differ"
    tolerance = max(tolerance, _TOLERANCE.get(expected.dtype.to_real(), 0.0))
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual.detach().to(wide), expected.detach().to(wide)
    largest = max(scale, _largest(expected))
    if torch.allclose(actual, expected, tolerance, tolerance * largest, equal_nan=True):
        return None
    return f"it is off by {float((actual - expected).abs().max()):.3g}, beside values of up to {largest:.3g}"


def _largest(tensor: Tensor) -> float:
    return float(tensor.detach().abs().nan_to_num(0, 0).max()) if tensor.numel() else 0.0


def _tensors(value: object, path: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif id(value) not in seen and not callable(value):
        seen.add(id(value))
        if isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from _tensors(item, f"{path}[{key!r}]", seen)
        else:
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            for name in [field.name for field in fields] or getattr(value, "__dict__", ()):
                yield from _tensors(getattr(value, name), f"{path}.{name}", seen)


def _plain_copy(module: Callable[..., Any], example_inputs: Any) -> tuple[Any, Any]:
    """A copy of the module and its inputs to run and write to, with nothing compiled in it."""
    memo = {}
    for _, tensor in _tensors(example_inputs, "", set()):
        if not tensor.is_leaf:
            memo[id(tensor)] = tensor.detach().clone().requires_grad_()
    if not isinstance(module, nn.Module):
        return module.wrapped if isinstance(module, Compiled) else module, copy.deepcopy(example_inputs, memo)
    if any(layout_of(parameter) is not None or parameter.is_meta for parameter in module.parameters()):
        raise ShardingError(
            "check needs the parameters' whole values.\n  Call it before sharding, off the meta device."
        )
    module, example_inputs = copy.deepcopy((module, example_inputs), memo)
    for part in module.modules():
        if isinstance(compiled := vars(part).get("forward"), Compiled):
            vars(part).pop("forward")
            vars(part).update({"forward": compiled.wrapped} if compiled.wrapped else {})
    return module, example_inputs


class _AllRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: "_Run", *arguments: Tensor) -> tuple[Tensor, ...]:
        ctx.run = run
        return tuple(run.forward(arguments))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.run.backward(incoming)


class _Run:
    """A compiled call on threads. With local batches, every rank gets the same one."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self._simulation = Simulation(compilation.lower(), compilation.settings.mesh, compilation.device)
        self.arguments: Sequence[Tensor] = ()
        self.incoming: Sequence[Tensor] = ()
        self.disagreement: str | None = None

    def _first_rank(self, ranks: list[list[Tensor]], what: str) -> list[Tensor]:
        for rank, results in enumerate(ranks):
            for found in filter(None, map(difference, results, ranks[0])):
                self.disagreement = f"rank {rank} has other {what} than rank 0: {found}"
        return ranks[0]

    def forward(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        compilation, self.arguments = self.compilation, [tensor.detach().clone() for tensor in arguments]
        types = [compilation.output_types[slot] for slot in self._simulation.host.forward_slots]
        return self._first_rank(
            self._simulation.forward(arguments, compilation.argument_types, types), "outputs"
        )

    def backward(self, incoming: Sequence[Tensor]) -> list[Tensor | None]:
        compilation, indices = self.compilation, self._simulation.host.gradients
        self.incoming = [incoming[slot] for slot in compilation.slots]
        types = [compilation.output_types[slot] for slot in compilation.slots]
        ranks = self._simulation.backward(
            self.incoming, types, [compilation.argument_types[i] for i in indices]
        )
        gradients = dict(zip(indices, self._first_rank(ranks, "gradients")))
        return [gradients.get(index) for index in range(len(self.arguments))]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        capture = self.compilation.capture
        tensors, sizes, objects = capture.guard(args, kwargs) or ([], (), ())
        seed = torch.tensor(_SEED, device=self.compilation.device)
        arguments = [seed if index is None else tensors[index] for index in self.compilation.inputs]
        outputs: Any = _AllRanks.apply(self, *arguments)
        outputs = [
            tensor if out.differentiable else tensor.detach() for tensor, out in zip(outputs, capture.outputs)
        ]
        for tensor, output in zip(outputs, capture.outputs):
            if output.input is not None:
                with torch.set_grad_enabled(output.differentiable):
                    tensors[output.input].copy_(tensor)
        return capture.effects(outputs, sizes, objects)

    def first_wrong_op(self) -> str:
        """A message that names the first op to differ when it is split.

        Each op runs on its own, split and whole, from the operands of an unsplit run.
        """
        info, block = self.compilation.stages["propagate"].unrolled()
        if self.compilation.capture.symbols.late:
            return "Its ops cannot be tried on their own, since some sizes depend on values."
        values: dict[Value, Tensor] = dict(zip(block.args, self.arguments))
        for op in (op for op in block.ops if isinstance(op, Op)):
            operands, primitive = [values[value] for value in op.operands], op.primitive
            if isinstance(primitive, Backward) and not self.incoming:
                break
            if isinstance(primitive, Boundary) or is_derived(primitive):
                values.update(zip(op.results, self.incoming if isinstance(primitive, Backward) else operands))
                continue
            types = types_of(op.operands)
            expected = run_whole(primitive, types, operands)
            values.update(zip(op.results, expected))
            if not any(
                p.is_split or p.is_partial for t in (*types, *types_of(op.results)) for _, p in t.layout
            ):
                continue
            try:
                ranks = run_primitive(primitive, types, operands, info.mesh)
                found = next(
                    filter(None, (d for results in ranks for d in map(difference, results, expected))), None
                )
            except (RuntimeError, IndexError, ValueError) as error:
                found = f"it fails with: {error}"
            if found:
                name = getattr(primitive, "target", op.name)
                return (
                    f"The first op that differs is {name} on ({', '.join(map(str, types))}): {found}.\n"
                    f"  At {op.origin}\n  If its rule comes from sw.register_rule, correct that. "
                    "Otherwise this is a bug."
                )
        return "No op differs when it is split on its own, so the cause is in the import or in a kernel."


def _observe(call: Callable[..., Any], module: object, inputs: Call) -> dict[str, Tensor | None]:
    """The outputs, what was written, and the gradients of a loss that weighs each element differently."""
    args, kwargs = inputs
    given = dict(_tensors({"args": args, "kwargs": kwargs}, "the input ", set()))
    trained = dict(module.named_parameters()) if isinstance(module, nn.Module) else {}
    trained = {name: tensor for name, tensor in (trained | given).items() if tensor.requires_grad}
    with example_draws():
        seen: dict[str, Any] = dict(_tensors(call(*args, **kwargs), "the output", set()))
    generator = torch.Generator().manual_seed(_SEED)
    outputs = [tensor for tensor in seen.values() if tensor.requires_grad]
    weights = [torch.randn(tensor.shape, generator=generator).to(tensor) for tensor in outputs]
    if outputs and trained:
        gradients = torch.autograd.grad(outputs, list(trained.values()), weights, materialize_grads=True)
        seen |= {f"the gradient of {name!r}": gradient for name, gradient in zip(trained, gradients)}
    buffers = module.named_buffers() if isinstance(module, nn.Module) else ()
    return seen | given | {f"the buffer {name!r}": buffer for name, buffer in buffers}


def _compiled(module: Any, call: Call, plan: _Planner, is_alone: bool) -> tuple[_Run, Any, Call]:
    module, inputs = _plain_copy(module, call)
    compilation = plan(module, inputs, is_alone)
    for op in compilation.func.ops() if compilation.settings.mesh.ranks > 1 else ():
        if isinstance(op.primitive, Attention) and op.primitive.dropout:
            raise UnsupportedError(
                "cannot check dropout inside a GPU's attention kernel, whose mask depends on the plan.\n"
                f"  At {op.origin}\n  Set its chance to 0, or check the module on the CPU."
            )
    return _Run(compilation), module, inputs


def _first_difference(actual: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float) -> str | None:
    # A gradient that is zero in exact arithmetic is rounding noise of the others.
    gradients = [_largest(tensor) for name, tensor in expected.items() if name.startswith("the gradient")]
    for name, tensor in expected.items():
        scale = 0.1 * max(gradients) if name.startswith("the gradient") else 0.0
        if found := difference(actual[name], tensor, tolerance, scale) if name in actual else "it is missing":
            return f"{name} differs from one process: {found}"
    return None


def check(
    module: Callable[..., Any],
    mesh: DeviceMesh | Mapping[str, int] | None,
    plan: PlanItem | Iterable[PlanItem],
    *,
    example_inputs: Any,
    **options: Any,
) -> None:
    """Raise an error that names the first op that differs, unless the plan gives eager's answer.

    It needs no process group, and leaves the module as it was. `options` are those of `compile`.
    A program that draws random numbers is compared with its own compiled form on one device. Of a module
    that runs eagerly in part, each submodule that compiles is checked.
    """
    require_callable(module)
    # Outputs that are dropped or left split are computed all the same, so compare them too.
    options = options | ({"outputs": "whole"} if options.get("outputs") == "loss" else {})
    call = split_inputs(example_inputs)

    def plan_whole(subject: Any, given: Call, is_alone: bool) -> Compilation:
        inputs = given[0] or given[1]
        if is_alone:
            return dry_compilation(subject, None, (), inputs, {"kernels": "aten"}, all_gradients=True)
        return dry_compilation(subject, mesh, plan, inputs, options, all_gradients=True)

    try:
        _check_call(module, call, plan_whole)
        return
    except UntraceableError as error:
        if options.get("fullgraph"):
            raise
        refusal = error
    if not isinstance(module, nn.Module) or not _check_parts(module, mesh, plan, call, options):
        raise UnsupportedError(
            f"there is nothing to check, since all of it runs eagerly: {refusal}"
        ) from refusal


def _check_parts(module: nn.Module, mesh: Any, plan: Any, call: Call, options: Mapping[str, Any]) -> int:
    """Check each submodule that compiles, on what it gets in an eager run. Returns how many calls that is."""
    root, call = _plain_copy(module, call)
    planner = PartPlanner(root, mesh, plan, call[0] or call[1], {**options, "outputs": "whole"})

    def check_part(path: str, part: nn.Module, given: Call) -> None:
        try:
            _check_call(part, given, partial(planner.compilation, path))
        except MismatchError as error:
            raise MismatchError(f"in {path!r}, {error}") from None

    return for_each_compiled_call(root, call, check_part)


def _check_call(module: Any, call: Call, plan: _Planner) -> None:
    run, ours, our_inputs = _compiled(module, call, plan, is_alone=False)
    if None in run.compilation.inputs:
        reference, theirs, their_inputs = _compiled(module, call, plan, is_alone=True)
    else:
        theirs, their_inputs = _plain_copy(module, call)
        reference = theirs.forward if isinstance(theirs, nn.Module) else theirs
    expected = _observe(reference, theirs, their_inputs)
    dtypes = {
        result.dtype for call in run.compilation.capture.trace.forward for result in call.results if result
    }
    try:
        actual = _observe(run, ours, our_inputs)
        found = _first_difference(
            actual, expected, max([_TOLERANCE.get(dtype, 0.0) for dtype in dtypes], default=0)
        )
    except (RuntimeError, IndexError, ValueError) as error:
        found = f"the sharded program fails where one process does not: {error}"
    if found := found or run.disagreement:
        raise MismatchError(f"{found}.\n  {run.first_wrong_op()}")

"""Seeded random programs of the ops that kernels hold, over shapes, strides and types."""

import contextlib
import math
import random
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from reference import TOLERANCE, assert_close
from triton.runtime.interpreter import InterpreterBuilder

import shardwright as sw
from shardwright.codegen.triton import pointwise, reductions
from shardwright.dialects import kernel
from shardwright.passes.fuse import members, prepare
from shardwright.runtime.kernels import launch as kernel_launch
from shardwright.runtime.kernels import tiles as kernel_tiles

FLOATS = [torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
SIZES = [1, 2, 3, 4, 4, 6, 8, 12, 17, 32]

# These give eager's very bits, so that steps and comparisons may follow them.
EXACT_UNARY = [torch.neg, torch.abs, torch.relu, torch.floor, lambda x: x * 0.5, lambda x: x.clamp(-1, 2)]
EXACT_BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum]
SMOOTH = [
    *(torch.tanh, torch.sigmoid, torch.erf, F.silu, torch.square),
    lambda x: F.gelu(x.clamp(-8, 8)),
    lambda x: F.gelu(x.clamp(-8, 8), approximate="tanh"),
    lambda x: x.tanh().exp(),
    lambda x: x.tanh().expm1(),
    lambda x: x.tanh().sin() + x.tanh().cos(),
    lambda x: (x * x + 1).log(),
    lambda x: (x * x).log1p(),
    lambda x: (x * x + 1).sqrt(),
    lambda x: (x * x + 1).rsqrt(),
    lambda x: (x * x + 1) ** 0.3,
    lambda x: x / (x * x + 2),
    lambda x: x / 3,
]


def strided(draw, tensor):
    """The same values, transposed, with gaps or at an offset in memory."""
    order = draw.sample(range(tensor.dim()), tensor.dim()) if draw.random() < 0.4 else range(tensor.dim())
    steps = [draw.choice([1, 1, 1, 2]) for _ in order]
    start = draw.choice([0, 0, 1])
    memory = tensor.new_zeros([tensor.shape[dim] * step + start for dim, step in zip(order, steps)])
    view = memory[tuple(slice(start, None, step) for step in steps)]
    return view.permute(sorted(range(tensor.dim()), key=list(order).__getitem__)).copy_(tensor)


def filled(draw, shape, dtype, special):
    generator = torch.Generator().manual_seed(draw.randrange(1 << 30))
    values = torch.randn(shape, generator=generator, dtype=torch.float64) * 2
    if dtype.is_floating_point and special and values.numel():
        for value in draw.sample([math.nan, math.inf, -math.inf, -0.0], 2):
            values.view(-1)[draw.randrange(values.numel())] = value
    values = values > 0 if dtype == torch.bool else values.abs() if dtype == torch.uint8 else values
    return strided(draw, values.to(dtype))


def view_step(draw, x):
    dim = draw.randrange(x.dim())
    size, order = x.shape[dim], draw.sample(range(x.dim()), x.dim())
    cut, step = draw.randrange(size), draw.choice([1, 1, 2, 3])
    sizes = draw.sample(list(x.shape), x.dim())
    before = (slice(None),) * dim
    options = [
        lambda x: x.permute(order),
        lambda x: x[(*before, slice(cut, None, step))],
        lambda x: x[(*before, slice(cut + 1))],
        lambda x: torch.cat([-x[(*before, slice(cut, None))], x[(*before, slice(cut))]], dim),
        lambda x: torch.cat([x, x * 2], dim),
        lambda x: F.pad(x, (cut % 3, 1)),
        lambda x: x.flatten(dim - 1, dim) if dim else x.flatten(),
        lambda x: x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]).flatten(dim, dim + 1),
        lambda x: x.reshape(sizes) if x.numel() == math.prod(sizes) else x.reshape(1, -1),
        lambda x: x + torch.arange(x.shape[-1], device=x.device).remainder(2).to(x.dtype),
    ]
    return draw.choice(options)


def reduction_step(draw, x):
    dims, keep = draw.sample(range(x.dim()), draw.randint(1, x.dim())), draw.random() < 0.7
    keep = keep or len(dims) == x.dim()
    exact = [lambda x: x.amax(dims, keep), lambda x: x.amin(dims, keep), lambda x: x - x.amax(dims, True)]
    if not x.is_floating_point():
        return draw.choice(
            [*exact, lambda x: x.sum(dims, keep), lambda x: x.sum(dims, keep, dtype=x.dtype)]
        ), True
    smooth = [
        lambda x: x.sum(dims, keep),
        lambda x: x.mean(dims, keep),
        lambda x: x - x.mean(dims, True),
        lambda x: x * (x.float().square().mean(dims, True) + 1).rsqrt().to(x.dtype),
        lambda x: x.softmax(dims[0]),
        lambda x: x.tanh().log_softmax(dims[0]),
        lambda x: F.layer_norm(x, x.shape[-1:], eps=1.0),
    ]
    return (draw.choice(exact), True) if draw.random() < 0.2 else (draw.choice(smooth), False)


class Program:
    """Steps are drawn while they run on the inputs, so each fits the shapes that it meets."""

    def __init__(self, seed):
        draw = self.draw = random.Random(seed)
        self.shape = [draw.choice(SIZES) for _ in range(draw.randint(1, 3))]
        self.special, dtype = draw.random() < 0.35, draw.choice(FLOATS)
        self.forms = [([True] * len(self.shape), dtype)] + [
            (
                [draw.random() < 0.7 for _ in self.shape],
                draw.choice([dtype] * 6 + FLOATS + INTEGERS + [torch.bool]),
            )
            for _ in range(draw.randint(1, 3))
        ]
        self.inputs, self.steps = self.make_inputs(self.shape), []
        values, self.exact = list(self.inputs), [True] * len(self.inputs)
        for _ in range(draw.randint(3, 12)):
            function, operands, is_exact = self._step(values)
            values.append(function(*(values[index] for index in operands)))
            self.steps.append((function, operands))
            self.exact.append(is_exact and all(self.exact[index] for index in operands))
        used = {index for _, operands in self.steps for index in operands}
        self.outputs = [
            i for i in range(len(self.inputs), len(values)) if i not in used or draw.random() < 0.15
        ]

    def make_inputs(self, shape):
        return [
            filled(self.draw, [size if has else 1 for size, has in zip(shape, dims)], dtype, self.special)
            for dims, dtype in self.forms
        ]

    def _step(self, values):
        draw = self.draw
        index = draw.choice([len(values) - 1, draw.randrange(len(values))])
        x, is_exact = values[index], self.exact[index]
        if x.dtype == torch.bool:
            dtype = draw.choice(FLOATS + INTEGERS)
            return (lambda x: (~x).to(dtype)), [index], True
        others = [i for i, other in enumerate(values) if other.dtype != torch.bool and _broadcast(x, other)]
        other = draw.choice(others)
        kind = draw.choice(["view"] * 3 + ["binary"] * 3 + ["reduce"] * 3 + ["unary"] * 2 + ["cast", "where"])
        both_exact = is_exact and self.exact[other]
        if kind == "view" and x.numel() < 4096:
            return view_step(draw, x), [index], True
        if kind == "reduce":
            function, stays_exact = reduction_step(draw, x)
            if is_exact or not stays_exact:
                return function, [index], stays_exact
        if kind == "where" and both_exact:
            compare = draw.choice([torch.lt, torch.ge, torch.eq, torch.ne])
            return (lambda x, y: torch.where(compare(x, y) ^ (x > 1), x, y * 2)), [index, other], True
        if kind == "cast":
            dtype = draw.choice(FLOATS + (FLOAT8 + INTEGERS[:4] if is_exact else []))
            if dtype in FLOAT8:
                return (lambda x: x.detach().to(dtype).float()), [index], True
            if dtype in INTEGERS:
                return (lambda x: torch.where(x.abs() < 100, x, 7).to(dtype)), [index], True
            return (lambda x: x.to(dtype)), [index], True
        if kind == "unary" and x.is_floating_point():
            return (
                (draw.choice(EXACT_UNARY), [index], True)
                if is_exact and draw.random() < 0.4
                else (draw.choice(SMOOTH), [index], False)
            )
        return draw.choice(EXACT_BINARY if both_exact else EXACT_BINARY[:3]), [index, other], True

    def values(self, *inputs):
        return _values(self.steps, inputs)

    def function(self):
        steps, outputs = self.steps, self.outputs

        def run(*inputs):
            values = _values(steps, inputs)
            return [values[index] for index in outputs]

        return run


def _values(steps, inputs):
    values = list(inputs)
    for function, operands in steps:
        values.append(function(*(values[index] for index in operands)))
    return values


def _broadcast(x, y):
    fits = all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1]))
    return fits and math.prod(torch.broadcast_shapes(x.shape, y.shape)) <= 16384


def _step_of(function, inputs, differentiate, device):
    inputs = [x.detach().to(device).requires_grad_(differentiate and x.is_floating_point()) for x in inputs]
    outputs, generator = function(*inputs), torch.Generator().manual_seed(0)
    if wanted := [output for output in outputs if output.requires_grad]:
        weights = [torch.randn(output.shape, generator=generator).to(output) for output in wanted]
        torch.autograd.backward(wanted, weights)
    return [output.detach() for output in outputs], [x.grad for x in inputs]


def _largest(tensors):
    finite = [x.double().abs().nan_to_num(0, 0).max() for x in tensors if x is not None and x.numel()]
    return float(max(finite, default=0))


def compare(program, compiled, inputs, device="cpu"):
    """Exact outputs must be equal. Others may be off by the rounding of the largest value on the way."""
    values = program.values(*inputs)
    tolerance = max(TOLERANCE.get(value.dtype, 0) for value in values)
    if any(value.dtype == torch.float32 for value in values) or tolerance < 1e-6:
        tolerance = max(tolerance, TOLERANCE[torch.float32])
    ours, theirs = (_step_of(f, inputs, not program.special, device) for f in (compiled, program.function()))
    for index, actual, expected in zip(program.outputs, ours[0], theirs[0], strict=True):
        allowed = 0 if program.exact[index] else tolerance
        assert_close(actual, expected, f"value {index}", allowed, _largest(values[: index + 1]))
    for index, (actual, expected) in enumerate(zip(ours[1], theirs[1])):
        assert_close(actual, expected, f"gradient {index}", tolerance, _largest([*theirs[1], *values]))


def check(seed, device="cpu"):
    program = Program(seed)
    compiled = sw.compile(program.function(), kernels="triton")
    compare(program, compiled, program.inputs, device)
    if seed % 3 == 0:
        # Other sizes compile once more, with symbols.
        inputs = program.make_inputs([size + 2 * (size > 1) for size in program.shape])
        try:
            program.values(*inputs)
        except (RuntimeError, IndexError):
            return
        compare(program, compiled, inputs, device)


@contextlib.contextmanager
def small_limits(wide=False):
    """Makes small tensors take the schedules, the many programs and the 64-bit offsets of large ones."""
    limits = [
        (kernel_tiles, "INTERPRETED_ELEMENTS", 256),
        (kernel_tiles, "_ROWS_TO_FILL_A_GPU", 1),
        (kernel, "MAX_HELD_COLUMNS", 8),
        (reductions, "_FEW_ROWS", 4),
        (prepare, "LONG_REDUCTION", 64),
        (members, "LONG_REDUCTION", 64),
        (kernel, "MIN_SKEWED_COLUMNS", 9),
        (pointwise, "_MIN_TILED_COLUMNS", 2),
        *[(kernel_launch, "NARROW_LIMIT", 0)] * wide,
    ]
    with contextlib.ExitStack() as stack:
        for module, name, value in limits:
            stack.enter_context(mock.patch.object(module, name, value))
        yield


@contextlib.contextmanager
def watched_launches():
    """Yields the kernels and calls that are interpreted, and fails any access outside a call's tensors."""
    launches, spans = [], []
    interpret = kernel_launch.KernelLauncher._interpret

    def watched(self, call):
        launches.append((self, call))
        spans[:] = [
            (
                x.data_ptr(),
                x.data_ptr() + x.element_size() * sum((n - 1) * s for n, s in zip(x.shape, x.stride())),
            )
            for x in call.tensors
            if x.numel()
        ]
        interpret(self, call)

    def guarded(name, mask_at):
        access = getattr(InterpreterBuilder, name)

        def run(self, *arguments, **options):
            addresses = arguments[0].data[np.broadcast_to(arguments[mask_at].data, arguments[0].data.shape)]
            if addresses.size:
                low, high = addresses.min(), addresses.max()
                assert any(first <= low and high <= last for first, last in spans), "out of bounds"
            result = access(self, *arguments, **options)
            if result is not None and arguments[mask_at + 1] is None:
                # On a GPU, what a mask leaves out is undefined.
                junk = np.full(result.data.nbytes, 0x7F + 0x80 * (len(launches) % 2), np.uint8)
                junk = junk.view(result.data.dtype).reshape(result.data.shape)
                result.data = np.where(arguments[mask_at].data, result.data, junk)
            return result

        return mock.patch.object(InterpreterBuilder, name, run)

    with (
        mock.patch.object(kernel_launch.KernelLauncher, "_interpret", watched),
        guarded("create_masked_load", 1),
        guarded("create_masked_store", 2),
    ):
        yield launches


def check_variant(seed):
    """Returns the launches."""
    with (
        watched_launches() as launches,
        small_limits(seed % 4 == 3) if seed % 2 else contextlib.nullcontext(),
    ):
        check(seed)
    return launches

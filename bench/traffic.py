"""Counts the launches and the bytes moved outside matmul and attention in a Llama-3-8B layer's step.

Eager and the generated program both run, on fake tensors, under one counter. No GPU is needed.
"""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import checkout  # noqa: F401
import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import shardwright as sw
from shardwright.dialects.ops import types_of
from shardwright.dialects.sw import functions, parse_module
from shardwright.runtime import allocation
from shardwright.runtime.comm.communicator import Communicator
from shardwright.runtime.kernels.launch import KernelLauncher
from shardwright.runtime.step.loading import load_source
from shardwright.torch_internals import FakeTensorMode, TorchDispatchMode

HIDDEN, INNER, HEADS, KEY_HEADS, BATCH, LENGTH = 4096, 14336, 32, 8, 2, 4096
HIDDEN_STATE_BYTES = 2 * BATCH * LENGTH * HIDDEN
# The matmuls, and what launches nothing.
_NOT_COUNTED = ("mm", "bmm", "empty", "new_empty", "_unsafe_view")


class Traffic(NamedTuple):
    """The kernel launches of a step, and the bytes that they read and write."""

    launches: int
    # In units of one hidden-state tensor.
    moved: float


def _bytes(tensor: Tensor) -> int:
    """The bytes that reading `tensor` moves. A dimension that only repeats is read once."""
    return (
        torch.Size(n for n, step in zip(tensor.shape, tensor.stride()) if step).numel()
        * tensor.element_size()
    )


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


class Counter(TorchDispatchMode):
    """Counts launches and bytes. An op reads each distinct operand once, and writes each result once."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = self.bytes = 0

    def count(self, tensors: list[Tensor]) -> None:
        self.launches += 1
        self.bytes += sum(map(_bytes, tensors))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        read, written = _tensors(args), _tensors(result)
        if name.startswith("addmm"):
            # What a matmul adds to is read for no product's sake.
            self.bytes += _bytes(args[0])
        elif written and not (func.is_view or name in _NOT_COUNTED or "attention" in name):
            self.count([*{id(x): x for x in read}.values(), *written])
        return result


def _counted(step: Callable[[], object]) -> Traffic:
    counter = Counter()
    with (
        counter,
        mock.patch.object(KernelLauncher, "__call__", lambda _, tensors, *rest: counter.count(tensors)),
    ):
        step()
    return Traffic(counter.launches, counter.bytes / HIDDEN_STATE_BYTES)


def _layer() -> tuple[torch.nn.Module, dict[str, Any]]:
    sizes = {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS, "attn_implementation": "sdpa"}
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        layer = LlamaDecoderLayer(LlamaConfig(hidden_size=HIDDEN, intermediate_size=INNER, **sizes), 0)
        angles = tuple(torch.empty(1, LENGTH, HIDDEN // HEADS) for _ in range(2))
        return layer, {
            "hidden_states": torch.empty(BATCH, LENGTH, HIDDEN, requires_grad=True),
            "position_embeddings": angles,
        }
    finally:
        torch.set_default_dtype(previous)


def eager() -> Traffic:
    with FakeTensorMode():
        layer, inputs = _layer()
        wanted, grad = (
            [inputs["hidden_states"], *layer.parameters()],
            torch.empty_like(inputs["hidden_states"]),
        )
        return _counted(lambda: torch.autograd.grad(layer(**inputs), wanted, grad))


def ours() -> Traffic:
    with torch.device("meta"):
        layer, inputs = _layer()
    report = sw.explain(layer, example_inputs=inputs, kernels="triton")
    program, rt = load_source(report.source), Communicator.alone(torch.device("cpu"))
    shapes = [tensor.shape for tensor in types_of(functions(parse_module(report.ir()))[0].block.args)]
    # Fake tensors have no pages to ask for.
    with FakeTensorMode(), mock.patch.object(allocation, "LARGE_BYTES", math.inf):
        arguments = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
        grad = torch.empty(BATCH, LENGTH, HIDDEN, dtype=torch.bfloat16)
        return _counted(lambda: program["backward"](rt, (), program["forward"](rt, (), arguments)[1], [grad]))


def least() -> Traffic:
    """The least traffic possible: one launch between two vendor calls, which moves only what crosses it."""
    inner, rotated = INNER / HIDDEN, 1 + KEY_HEADS / HEADS
    forward = {"norm": 2, "rotary": 2 * rotated, "add and norm": 4, "SwiGLU": 3 * inner, "add": 3}
    backward = {"SwiGLU": 5 * inner, "norm and add": 4, "rotary": 2 * rotated, "first norm and add": 4}
    # Two matmuls' gradients meet at the second norm, and three at the first.
    summed = 1 + 2
    return Traffic(len(forward) + len(backward), sum(forward.values()) + sum(backward.values()) + summed)


def main() -> bool:
    rows = {"eager": eager(), "Shardwright": ours(), "least possible": least()}
    print(f"bf16, {BATCH} x {LENGTH} tokens. One hidden state is {HIDDEN_STATE_BYTES >> 20} MiB.")
    print(f"{'':<16}{'launches':>9}{'of eager':>10}{'hidden states moved':>21}{'of eager':>10}")
    for name, (launches, moved) in rows.items():
        shares = launches / rows["eager"].launches, moved / rows["eager"].moved
        print(f"{name:<16}{launches:>9}{shares[0]:>10.2f}{moved:>21.1f}{shares[1]:>10.2f}")
    return any(3 * mine > theirs for mine, theirs in zip(rows["Shardwright"], rows["eager"]))


if __name__ == "__main__":
    sys.exit(main())

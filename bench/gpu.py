"""Times each kernel family and a whole bf16 Llama step on one GPU, beside eager and `torch.compile`.

With --toy it runs the same code at tiny sizes, on a CPU if there is no GPU. Those times mean nothing.
"""

import argparse
import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import checkout  # noqa: F401
import decoder
import torch
from families import families
from torch import Tensor

import shardwright as sw
from shardwright.runtime.kernel_launch import Kernel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Kernels that move this much should reach this share of a copy's bandwidth.
LARGE_BYTES, TARGET_SHARE = 64 << 20, 0.85
# After this long `torch.compile` is left out of the families, so that the whole run stays under 8 minutes.
PEER_DEADLINE_SECONDS = 330
STARTED = time.monotonic()


def seconds(work: Callable[[], object], repeats: int, device_only: bool = True) -> float:
    """The median. `device_only` empties the L2 cache first, for long enough that the host runs ahead."""
    work()
    if DEVICE == "cpu":
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
    flush, pairs = torch.empty((1 << 30) * device_only, dtype=torch.uint8, device=DEVICE), []
    for _ in range(repeats):
        pairs.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        for _ in range(6 * device_only):
            flush.zero_()
        pairs[-1][0].record()
        work()
        pairs[-1][1].record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairs) / 1e3


def copy_bandwidth(count: int) -> float:
    source = torch.zeros(count // 4, device=DEVICE)
    return 2 * count / seconds(partial(torch.empty_like(source).copy_, source), 20)


def torch_compiled(function: Any) -> Any:
    # Inductor on a CPU would take a C++ compiler and minutes.
    return torch.compile(function, dynamic=False, backend="inductor" if DEVICE == "cuda" else "aot_eager")


@contextlib.contextmanager
def recorded_launches() -> Iterator[list[tuple[Kernel, tuple[Any, ...]]]]:
    launches, launch = [], Kernel.__call__

    def record(kernel: Kernel, *arguments: Any) -> None:
        launches.append((kernel, arguments))
        launch(kernel, *arguments)

    with mock.patch.object(Kernel, "__call__", record):
        yield launches


def family_step(function: Any, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
    outputs = function(*inputs)
    return [*outputs, *torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], grads)]


def require_close(name: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    for actual, expected in zip(ours, theirs, strict=True):
        error, size = (
            torch.linalg.vector_norm(x.detach(), dtype=torch.float32) for x in (actual - expected, expected)
        )
        if not error <= 0.05 * size:
            sys.exit(f"{name} differs from its reference by {error / size:.1%}")


def time_family(name: str, function: Any, inputs: Sequence[Tensor], bandwidth: float) -> list[float]:
    """Prints its times, and returns the shares of its large kernels."""
    grads = [torch.randn_like(output) for output in function(*inputs)]
    ours = partial(family_step, sw.compile(function, kernels="triton"), inputs, grads)
    # Only the ATen path draws the same masks.
    reference = sw.compile(function, kernels="aten") if "dropout" in name else function
    torch.manual_seed(0)
    expected = family_step(reference, inputs, grads)
    torch.manual_seed(0)
    with recorded_launches() as launches:
        require_close(name, ours(), expected)
    del expected
    times = {"ours": seconds(ours, 20), "eager": seconds(partial(family_step, function, inputs, grads), 10)}
    if time.monotonic() - STARTED < PEER_DEADLINE_SECONDS:
        times["torch.compile"] = seconds(partial(family_step, torch_compiled(function), inputs, grads), 20)
    print(f"{name}: " + ", ".join(f"{who} {taken * 1e6:.0f} us" for who, taken in times.items()), flush=True)
    shares = []
    for kernel, arguments in launches:
        # A kernel that only looks a few elements up walks a space smaller than its operand.
        walked = sum(rows * columns for rows, columns in arguments[1])
        moved = sum(min(x.numel(), walked) * x.element_size() for x in arguments[0])
        taken = seconds(partial(kernel, *arguments), 20)
        share = moved / taken / bandwidth
        shares += [share] * (moved >= LARGE_BYTES)
        label = f"{kernel.function.__name__} ({kernel.schedule})"
        print(f"    {label:<48}{moved / 2**20:9.1f} MiB {taken * 1e6:9.1f} us {share:6.0%} of a copy")
    return shares


def graphed(step: Callable[[], object]) -> Callable[[], None]:
    """The step as a CUDA graph, after a warm-up on a side stream as capture needs."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def time_llama(sizes: decoder.Sizes, batch: int, length: int) -> float:
    """Prints the times, and returns ours as a multiple of `torch.compile`'s."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = decoder.Llama(sizes).bfloat16()
        ids, labels = torch.randint(sizes.vocabulary, (2, batch, length))

    def step(run: Any) -> list[Tensor]:
        model.zero_grad()
        (loss := run(ids, labels)).backward()
        return [loss.detach(), *(p.grad for p in model.layers[0].parameters())]

    print(
        f"\nLlama, {sizes.layers} layers {sizes.hidden} wide, {batch} x {length} tokens, forward and backward"
    )
    expected, times = step(model), {}
    # `sw.compile` works in place, so it goes last.
    for name, prepare in {
        "eager": lambda m: m,
        "torch.compile": torch_compiled,
        "ours": partial(sw.compile, kernels="triton"),
    }.items():
        start, run = time.perf_counter(), prepare(model)
        require_close(f"{name}'s Llama", step(run), expected)
        first = time.perf_counter() - start
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        times[name] = seconds(partial(step, run), 10, device_only=False)
        peak = f", peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB" if DEVICE == "cuda" else ""
        print(f"    {name:<22}{times[name] * 1e3:9.2f} ms, first step {first:.0f} s{peak}", flush=True)
    if DEVICE == "cuda":
        replayed = seconds(graphed(partial(step, model)), 10, False)
        print(f"    {'ours, as a CUDA graph':<22}{replayed * 1e3:9.2f} ms")
    return times["ours"] / times["torch.compile"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that it runs")
    toy = parser.parse_args().toy
    if DEVICE == "cpu" and not toy:
        sys.exit("There is no CUDA device. With --toy this runs at tiny sizes on a CPU.")
    sizes, batch, length = (
        (decoder.TOY._replace(layers=1), 2, 8) if toy else (decoder.Sizes(layers=4), 2, 4096)
    )
    bandwidth = copy_bandwidth(1 << 20 if toy else 1 << 30)
    card = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{card}, torch {torch.__version__}: a copy moves {bandwidth / 1e9:.0f} GB/s")
    ratio = time_llama(sizes, batch, length if toy else length // 2)
    print("\nForward and backward of each family, and below it our kernels one by one")
    shares = [
        share
        for name, (function, make_inputs) in families(sizes, batch, length, DEVICE).items()
        for share in time_family(name, function, make_inputs(), bandwidth)
    ]
    reached = sum(share >= TARGET_SHARE for share in shares)
    print(f"\n{reached} of {len(shares)} large kernels reach {TARGET_SHARE:.0%} of a copy's bandwidth.")
    print(f"The Llama step takes {ratio:.3f} times torch.compile's; the target is at most 1.")
    print(f"This took {time.monotonic() - STARTED:.0f} s.")


if __name__ == "__main__":
    main()

"""The GPU's launch path and its tuning, on a stand-in for Triton's driver.

Triton dispatches and compiles for sm_90 as usual. The stand-in then holds each launch to what its kernel
was specialized on, and runs it in the interpreter with the GPU's own tile and grid.
"""

import json
import os
import threading
from types import SimpleNamespace

import pytest
import torch
import triton
from ranks import on_ranks
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

import shardwright as sw
from shardwright.api.reporting.kernels import typical_launch
from shardwright.runtime import progress
from shardwright.runtime.kernels import interpreter as kernel_interpreter
from shardwright.runtime.kernels import launch as kernel_launch
from shardwright.runtime.kernels import parallel
from shardwright.runtime.kernels import tiles as kernel_tiles
from shardwright.runtime.kernels import tuning as kernel_tuning
from shardwright.runtime.kernels.launch import KernelLauncher
from shardwright.runtime.kernels.tiles import Tile


class Driver:
    def __init__(self):
        self.tiles, self.dispatches, self.timings, self.capturing = [], 0, 0, False
        # Tuning finds the tile at this index the fastest.
        self.fastest = 1
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (None, None, 32, 0, 1024),
            get_device_properties=lambda _: {"max_shared_mem": 227 << 10},
        )

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def launcher_cls(self, source, metadata):
        def launch(*arguments):
            grid, values = arguments[:3], arguments[9:]
            assert len(values) == len(source.signature)
            assert all(values[index] == constant for (index,), constant in source.constants.items())
            for (index,), promises in source.attrs.items():
                number = values[index].data_ptr() if torch.is_tensor(values[index]) else values[index]
                assert not promises or number % 16 == 0
            for value, expected in zip(values, source.signature.values()):
                assert not torch.is_tensor(value) or mangle_type(value) == expected
            first = source.fn.arg_names.index("ROWS")
            self.tiles.append(Tile(*values[first : first + 2], metadata.num_warps, *values[first + 3 :]))
            kernel_interpreter.interpret(source.fn, grid, values[:first], values[first:])

        return launch

    def seconds(self, launch):
        launch()
        self.timings += 1
        return float((self.timings - 1) % 3 != self.fastest)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    driver, run = Driver(), KernelLauncher._run

    def counted(*arguments):
        driver.dispatches += 1
        return run(*arguments)

    def on_the_gpu(kernel, tensors, spaces, sizes=(), streams=()):
        kernel.launch(0, tensors, spaces, sizes, streams)

    monkeypatch.setenv("SHARDWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "stand-in")
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: driver.capturing)
    monkeypatch.setattr(KernelLauncher, "__call__", on_the_gpu)
    monkeypatch.setattr(KernelLauncher, "_run", counted)
    monkeypatch.setattr(kernel_launch, "TUNED_BYTES", 1 << 14)
    monkeypatch.setattr(kernel_tuning, "device_seconds", driver.seconds)
    monkeypatch.setattr(kernel_tuning, "_chosen", {})
    return driver


def scaled(x):
    return x * 3 + 1


def run_anew(x):
    """As a new process would."""
    kernel_tuning._chosen.clear()
    assert torch.equal(sw.compile(scaled, kernels="triton")(x), scaled(x))


def test_a_repeated_launch_skips_dispatch_unless_it_is_aligned_otherwise(gpu):
    compiled, memory = sw.compile(scaled, kernels="triton"), torch.randn(100)
    for start, dispatches in ((0, 1), (4, 1), (1, 2), (5, 2), (0, 2)):
        x = memory[start : start + 64]
        assert torch.equal(compiled(x), scaled(x)) and gpu.dispatches == dispatches
    assert len(gpu.tiles) == 5 and not gpu.timings


def test_kernels_with_the_same_text_and_other_types_are_launched_as_their_own(gpu):
    def twice(x, y):
        return (x * x).cumsum(0), (y * y).cumsum(0)

    inputs = torch.randn(64), torch.randn(64, dtype=torch.float64)
    torch.testing.assert_close(sw.compile(twice, kernels="triton")(*inputs), twice(*inputs))
    (kernel,) = sw.explain(scaled, example_inputs=inputs[0], kernels="triton").kernels
    loaded, _ = typical_launch(kernel)
    for x in inputs:
        loaded([x, result := torch.empty_like(x)], ((1, 64),))
        assert torch.equal(result, scaled(x))


def test_the_fastest_tile_is_kept_on_disk(gpu, tmp_path):
    x, tiles = torch.randn(5000), kernel_tiles.candidates("flat", [(1, 5000)], 4)
    run_anew(x)
    assert gpu.tiles == [*tiles, tiles[1]]
    run_anew(x)
    assert gpu.timings == 3 and gpu.tiles[-1] == tiles[1]
    (entry,) = tmp_path.glob("tiles-*/*")
    assert entry.parent.stat().st_mode & 0o777 == 0o700
    for damage in ("", "[1, 3, 4]", "{"):
        entry.write_text(damage)
        gpu.fastest = 2
        run_anew(x)
        assert gpu.tiles[-1] == tiles[2] and json.loads(entry.read_text()) == list(tiles[2])


def test_a_loop_loads_less_far_ahead_on_a_card_with_less_shared_memory(gpu, monkeypatch):
    monkeypatch.setattr(triton.compiler.compiler, "max_shared_mem", lambda _: 6 << 10)
    monkeypatch.setattr(kernel_tiles, "_ROWS_TO_FILL_A_GPU", 1)
    x = torch.randn(2, 16384, dtype=torch.bfloat16)
    torch.testing.assert_close(sw.compile(lambda x: x.amax(1), kernels="triton")(x), x.amax(1))
    assert [tile.stages for tile in gpu.tiles] == [2]


def test_nothing_is_timed_while_a_graph_is_captured(gpu, tmp_path):
    gpu.capturing = True
    run_anew(torch.randn(5000))
    assert not gpu.timings and not list(tmp_path.glob("tiles-*/*"))


def test_ranks_whose_timings_differ_get_the_same_bits(gpu, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_CACHE", "off")
    x, y = torch.randn(5000), torch.randn(130, 72)

    def work(mesh):
        gpu.fastest = 2 * mesh.get_rank()
        results = sw.compile(lambda x, y: (scaled(x), y.sum(1), y.sum(0)), kernels="triton")(x, y)
        for ours, exact in zip(results, (scaled(x), y.double().sum(1), y.double().sum(0))):
            torch.testing.assert_close(ours, exact.float())
        return [result.tolist() for result in results], gpu.timings, set(enumerate(gpu.tiles))

    (first, timings, tiles), (second, _, other_tiles) = on_ranks({"dp": 2}, work)
    # Only the pointwise kernel is tuned.
    assert first == second and timings == 3 and len(tiles - other_tiles) == 1


@pytest.fixture
def compiles(gpu, monkeypatch):
    """The kernels that compile `ahead`, on two threads that first call `before`, or `late`, at a launch."""
    seen, compile_ = SimpleNamespace(ahead=[], late=[], before=lambda: None), JITFunction._do_compile

    def noted(function, *arguments):
        is_late = threading.current_thread() is threading.main_thread()
        if not is_late:
            seen.before()
        (seen.late if is_late else seen.ahead).append(function.__name__)
        return compile_(function, *arguments)

    monkeypatch.setattr(JITFunction, "_do_compile", noted)
    monkeypatch.setattr(parallel, "share_of_node", lambda jobs: (2, 0))
    return seen


def squared(x):
    return x * x


def check_step(compiled, x):
    ours, incoming = x.detach().requires_grad_(), torch.randn(x.shape)
    compiled(ours).backward(incoming)
    torch.testing.assert_close(ours.grad, 2 * x * incoming)


def test_forward_and_backward_compile_at_once_for_each_new_kind_of_size(compiles, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    # Neither compile goes on until the other has begun.
    compiles.before = threading.Barrier(2, timeout=30).wait
    compiled = sw.compile(squared, kernels="triton")
    # The second makes the size a symbol, and Triton tells the multiples of 16 from the others.
    for length, count in ((32, 2), (48, 4), (50, 6), (51, 6)):
        check_step(compiled, torch.randn(length))
        assert len(compiles.ahead) == count and not compiles.late
    assert "compiling Triton kernels: 100%" in capsys.readouterr().err


def test_the_tiles_to_tune_compile_at_once_and_later_only_the_winner(compiles):
    run_anew(torch.randn(5000))
    assert (len(compiles.ahead), len(compiles.late)) == (3, 0)
    run_anew(torch.randn(5000))
    assert (len(compiles.ahead), len(compiles.late)) == (3, 1)


def test_a_compile_that_fails_ahead_is_left_to_its_launch(compiles):
    compiles.before = lambda: 1 / 0
    check_step(sw.compile(squared, kernels="triton"), torch.randn(32))
    assert len(compiles.late) == 2


def test_a_wrong_guess_is_not_launched(compiles):
    # Backward is expected to find it aligned.
    check_step(sw.compile(squared, kernels="triton"), torch.randn(33)[1:])
    assert [name.rpartition("_")[2] for name in compiles.late] == ["backward"]


@pytest.mark.parametrize(
    ("cores", "allowed", "ranks", "share"),
    [(32, 32, 8, (4, 15)), (32, 2, 8, (2, 15)), (2, 2, 4, (1, 30)), (64, 64, "", (8, 0))],
)
def test_ranks_share_the_cores_and_start_with_different_kernels(cores, allowed, ranks, share, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert parallel.share_of_node(40) == share

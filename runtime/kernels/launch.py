"""Launches generated kernels: compiled on a GPU, and in Triton's interpreter on a CPU."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import mangle_type

from ...errors import UnsupportedError
from ...patches import TRITON_LOCK, default_triton_cache
from ..cache_folder import triton_folder
from . import tiles as kernel_tiles
from . import tuning as kernel_tuning
from .interpreter import interpret
from .parallel import compile_together
from .tiles import Spaces, Tile

# The last tile reaches past the end of its tensor, and those offsets must not overflow either.
NARROW_LIMIT = (1 << 31) - (1 << 24)
# Below this, a launch costs more than any tile can save.
TUNED_BYTES = 1 << 22
_MAX_REMEMBERED = 1024
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class LaunchArguments(NamedTuple):
    """The arguments of one launch. `numbers` are its strides, sizes and random streams."""

    tensors: Sequence[Tensor]
    spaces: Spaces
    numbers: tuple[int, ...]
    index_type: Any

    @property
    def largest(self) -> Tensor:
        return max(self.tensors, key=torch.numel)

    def constants(self, tile: Tile) -> tuple[Any, ...]:
        constants = tile.rows, tile.columns, self.index_type
        return (*constants, tile.stages) if tile.stages else constants

    @property
    def specialization(self) -> tuple[object, ...]:
        """What Triton compiles anew for, apart from the tile."""
        pointers = [(tensor.dtype, tensor.data_ptr() % 16 == 0) for tensor in self.tensors]
        return self.index_type, *pointers, *[(n == 1, n % 16 == 0, abs(n) >> 31 > 0) for n in self.numbers]


def _span(tensor: Tensor) -> int:
    return max(tensor.numel(), sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride())))


def _options(tile: Tile, target: Any) -> dict[str, Any]:
    """The options for Triton's compiler.

    Fused multiply-adds round otherwise than eager does, and where they fall could depend on the tile.
    """
    return {"num_warps": max(1, tile.warps * 32 // target.warp_size), "enable_fp_fusion": False}


def _target(name: str) -> GPUTarget:
    if match := re.fullmatch(r"sm_([0-9]{2,3})", str(name)):
        return GPUTarget("cuda", int(match[1]), 32)
    if re.fullmatch(r"gfx[0-9a-f]{3,4}", str(name)):
        return GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32)
    raise UnsupportedError(f'{name!r} names no GPU.\n  Use a name such as "sm_90" or "gfx942".')


class KernelLauncher:
    """Launches a Triton function of pointers, then the strides of the `strided` ones, sizes and streams."""

    def __init__(self, function: Any, schedule: str, strided: tuple[int, ...]) -> None:
        self.function, self.schedule, self.strided = function, schedule, strided
        self._launches: dict[object, tuple[Callable[..., Any], tuple[Any, ...]]] = {}
        self._specializations: set[object] = set()
        # The launches that its program is about to make, with this kernel and with others.
        self.expected: Callable[[], Iterable[tuple[KernelLauncher, LaunchArguments]]] = tuple

    def __call__(
        self,
        tensors: list[Tensor],
        spaces: Spaces,
        sizes: tuple[int, ...] = (),
        streams: tuple[int, ...] = (),
    ) -> None:
        device = tensors[-1].get_device()
        if device < 0:
            self._interpret(self.call(tensors, spaces, sizes, streams))
        elif device != torch.cuda.current_device():
            with torch.cuda.device(device):
                self.launch(device, tensors, spaces, sizes, streams)
        else:
            self.launch(device, tensors, spaces, sizes, streams)

    def launch(
        self,
        device: int,
        tensors: list[Tensor],
        spaces: Spaces,
        sizes: tuple[int, ...],
        streams: tuple[int, ...],
    ) -> None:
        """Launch on a GPU. A repeat skips Triton's dispatch, by a key of all that Triton specializes on."""
        layouts = [(tensors[index].shape, tensors[index].stride()) for index in self.strided]
        pointers = [(tensor.dtype, tensor.data_ptr() & 15) for tensor in tensors]
        key = (device, spaces, sizes, streams, *layouts, *pointers)
        if known := self._launches.get(key):
            known[0](*tensors, *known[1])
            return
        call = self.call(tensors, spaces, sizes, streams)
        self._compile_ahead(device, call)
        tile = self._tile(call)
        grid = kernel_tiles.grid(self.schedule, spaces, tile)
        if 0 in grid:
            return
        while True:
            try:
                compiled = self._run(call, tile)
                break
            except OutOfResources:
                # Each stage takes shared memory. Their number changes no result.
                if tile.stages < 2:
                    raise
                tile = tile._replace(stages=tile.stages - 1)
        # On ROCm it also specializes on the size of each tensor's storage.
        if not torch.version.hip:
            if len(self._launches) >= _MAX_REMEMBERED:
                self._launches.clear()
            self._launches[key] = compiled[grid], (*call.numbers, *call.constants(tile))

    def call(
        self, tensors: Sequence[Tensor], spaces: Spaces, sizes: tuple[int, ...], streams: tuple[int, ...]
    ) -> LaunchArguments:
        strides = [stride for index in self.strided for stride in tensors[index].stride()]
        reach = max(*map(_span, tensors), *(rows * columns for rows, columns in spaces), *map(abs, sizes))
        pointers = [tensor.view(torch.uint8) if tensor.dtype in _FLOAT8 else tensor for tensor in tensors]
        return LaunchArguments(
            pointers, spaces, (*strides, *sizes, *streams), tl.int32 if reach < NARROW_LIMIT else tl.int64
        )

    def tiles(self, call: LaunchArguments) -> list[Tile]:
        """The tiles that tuning chooses among."""
        tiles = kernel_tiles.candidates(self.schedule, call.spaces, call.largest.element_size())
        return tiles if call.largest.nbytes >= TUNED_BYTES else tiles[:1]

    def _dispatch(self, call: LaunchArguments, tile: Tile, only_compiles: bool) -> Callable[[], Any]:
        """The call of Triton, which compiles the kernel unless it has it."""
        # Asking for the target already compiles Triton's driver module into its cache.
        default_triton_cache(triton_folder)
        options = _options(tile, triton.runtime.driver.active.get_current_target())
        grid = kernel_tiles.grid(self.schedule, call.spaces, tile)
        arguments = (*call.tensors, *call.numbers, *call.constants(tile))
        return partial(self.function.run, *arguments, grid=grid, warmup=only_compiles, **options)

    def _run(self, call: LaunchArguments, tile: Tile) -> Any:
        launch = self._dispatch(call, tile, only_compiles=False)
        with TRITON_LOCK:
            return launch()

    def _new_compiles(self, device: int, call: LaunchArguments) -> list[Callable[[], Any]]:
        """The compiles that a launch will need, apart from those that were asked for before."""
        tiles, form = self.tiles(call), call.specialization
        new = [tile for tile in tiles if (device, form, tile) not in self._specializations]
        if not new or 0 in kernel_tiles.grid(self.schedule, call.spaces, tiles[0]):
            return []
        if len(tiles) > 1 and (known := kernel_tuning.known_tile(self._tuning_key(call, tiles), tiles)):
            new = [known] if known in new else []
        self._specializations.update((device, form, tile) for tile in new)
        return [self._dispatch(call, tile, only_compiles=True) for tile in new]

    def _compile_ahead(self, device: int, call: LaunchArguments) -> None:
        """If this launch has to compile, compile all that the program will need along with it."""
        if torch.cuda.is_current_stream_capturing() or not (jobs := self._new_compiles(device, call)):
            return
        # These are guesses, and a program with impossible sizes has an error of its own to raise.
        with suppress(ArithmeticError, RuntimeError, TypeError):
            for launcher, later in self.expected():
                jobs += launcher._new_compiles(device, later)
        if len(jobs) > 1:
            compile_together(jobs, device)

    def _tuning_key(self, call: LaunchArguments, tiles: list[Tile]) -> object:
        # Sizes within a factor of two share a choice, so that changing lengths do not tune again and again.
        forms = [(t.dtype, [min(step, 2) for step in t.stride()]) for t in call.tensors]
        size, card = call.largest.nbytes.bit_length(), torch.cuda.get_device_name()
        return self.function.src, triton.__version__, card, size, forms, tiles

    def _tile(self, call: LaunchArguments) -> Tile:
        if len(tiles := self.tiles(call)) == 1:
            return tiles[0]

        def seconds(tile: Tile) -> float:
            return kernel_tuning.device_seconds(partial(self._run, call, tile))

        can_time = not torch.cuda.is_current_stream_capturing()
        return kernel_tuning.best_tile(self._tuning_key(call, tiles), tiles, seconds if can_time else None)

    def _interpret(self, call: LaunchArguments) -> None:
        if not all(tensor.is_cpu for tensor in call.tensors):
            devices = ", ".join(sorted({str(tensor.device) for tensor in call.tensors}))
            raise UnsupportedError(f'cannot run a Triton kernel on {devices}.\n  Use kernels="aten".')
        tile = kernel_tiles.interpreted(self.schedule, call.spaces)
        grid = kernel_tiles.grid(self.schedule, call.spaces, tile)
        with torch.profiler.record_function(self.function.__name__):
            interpret(self.function, grid, (*call.tensors, *call.numbers), call.constants(tile))

    def compile(self, target: str, call: LaunchArguments, tile: Tile | None = None) -> Any:
        """Compile without a GPU, but specialized as this launch would be if its tensors are aligned."""
        tile, names = tile or self.tiles(call)[0], self.function.arg_names
        values = (*call.tensors, *call.numbers)
        constants = dict(zip(names[len(values) :], call.constants(tile)))
        constants |= {name: 1 for name, value in zip(names, values) if isinstance(value, int) and value == 1}
        signature = dict(zip(names, map(mangle_type, values))) | dict.fromkeys(constants, "constexpr")
        aligned = [i for i, value in enumerate(values) if isinstance(value, Tensor) or value % 16 == 0]
        source = ASTSource(
            self.function, signature, constants, {(i,): [["tt.divisibility", 16]] for i in aligned}
        )
        gpu = _target(target)
        default_triton_cache(triton_folder)
        with TRITON_LOCK:
            return triton.compile(source, target=gpu, options=_options(tile, gpu))


def kernel(schedule: str, strided: tuple[int, ...] = ()) -> Callable[[Any], KernelLauncher]:
    return lambda function: KernelLauncher(function, schedule, strided)

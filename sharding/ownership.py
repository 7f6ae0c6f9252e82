"""Which elements of a tensor a rank holds, for sizes that are known."""

from collections.abc import Mapping
from typing import cast

from .mesh import Mesh
from .placement import Part
from .sizes import Size, chunk, chunk_start, evaluate
from .tensor_type import TensorType


def with_sizes(tensor: TensorType, values: Mapping[str, int]) -> TensorType:
    """The type with these values in place of its symbols."""

    def known(size: Size) -> int:
        return evaluate(size, values.__getitem__)

    layout = tuple(
        (axis, placement._replace(parts=tuple(Part(*map(known, part)) for part in placement.parts)))
        for axis, placement in tensor.layout
    )
    return TensorType(tensor.dtype, tuple(map(known, tensor.shape)), layout)


def _window(runs: list[range], start: int, length: int) -> list[range]:
    """Items `start` to `start + length` of the runs laid end to end."""
    found = []
    for run in runs:
        found.append(run[max(0, start) : max(0, start + length)])
        start -= len(run)
    return [run for run in found if run]


def owned_runs(tensor: TensorType, mesh: Mesh, coordinate: tuple[int, ...]) -> list[list[range]]:
    """For each dimension, the runs of global indices that the rank holds, in their local order."""
    tensor = with_sizes(tensor, mesh.rank_values(coordinate))
    dims = [[range(cast(int, size))] for size in tensor.shape]
    for axis, placement in tensor.layout:
        if placement.is_split:
            runs, ways, index = dims[placement.dim], mesh.size(axis), coordinate[mesh.index(axis)]
            dims[placement.dim], offset, index = [], 0, cast(int, placement.piece_of(index, ways))
            for part in placement.parts_of(sum(map(len, runs))):
                outer, count, inner = cast(tuple[int, int, int], part)
                for _ in range(outer):
                    start = offset + chunk_start(count, ways, index) * inner
                    dims[placement.dim] += _window(runs, start, chunk(count, ways, index) * inner)
                    offset += count * inner
    return dims

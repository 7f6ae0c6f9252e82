"""How large a piece of its space each program of a kernel takes."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

# Rows and columns. A pointwise kernel has one pair for each part, and a split reduction a second pair
# for its partials.
Spaces: TypeAlias = Sequence[tuple[int, int]]

POINTWISE = ("flat", "tiled", "transposed")
# The interpreter pays for each program, and little for a program's size.
INTERPRETED_ELEMENTS = 1 << 15
_ROWS_TO_FILL_A_GPU = 512


class Tile(NamedTuple):
    """The block that one program works on.

    `warps` counts those of 32 threads. A loop that loads ahead has `stages` turns under way at once.
    """

    rows: int
    columns: int
    warps: int = 4
    stages: int = 0


def _power_of_two(count: int) -> int:
    return 1 << max(0, count - 1).bit_length()


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _width(columns: int, most: int) -> int:
    """The width of a block of columns, which leaves the last block full if a long enough one can."""
    even = columns & -columns
    return min(most, even if even >= 128 else _power_of_two(columns))


def _filled(elements: int, columns: int, each: int) -> Tile:
    """A tile of about `elements` in all, of which a thread has `each`."""
    rows = max(1, elements // columns)
    return Tile(rows, columns, max(1, min(16, rows * columns // (32 * each))))


def _warps_abreast(columns: int) -> Tile:
    """A tile of 16 elements a thread, with the warps side by side.

    If they were stacked, Triton would lay a row of weights out otherwise, and move the tile to and fro.
    """
    rows = 1 if columns > 2048 else max(2, 512 // columns)
    return Tile(rows, columns, max(1, rows * columns // 512))


def candidates(schedule: str, spaces: Spaces, item_bytes: int) -> list[Tile]:
    """The tiles worth trying, the best guess first. `item_bytes` is that of the largest tensor's elements.

    A tile decides the order in which a reduction adds. So a reduction has one candidate, which follows
    from its sizes, and every rank rounds alike without asking the others.
    """
    rows, columns = max(spaces, key=lambda space: space[0] * space[1])
    # So many elements a thread make a 128-bit load.
    vector = max(8, 16 // item_bytes)
    shapes = [(128 * vector, vector), (256 * vector, vector), (512 * vector, 2 * vector)]
    squares = [Tile(64, 64, 8), Tile(32, 32, 4)]
    match schedule:
        case "flat":
            return [_filled(elements, elements, each) for elements, each in shapes]
        case "tiled":
            return [_filled(count, _width(columns, count), each) for count, each in shapes] + squares[:1]
        case "transposed":
            return [*squares, Tile(128, 64, 8)]
        case "rows" if 512 < columns <= 1024:
            return [_warps_abreast(1024)]
        case "rows":
            return [_filled(1024, _power_of_two(columns), 8 if columns <= 2048 else 16)]
        case "looped" if columns > 1024 and rows >= _ROWS_TO_FILL_A_GPU:
            return [Tile(1, 2048, 4, stages=3)]
        case "looped":
            return [_filled(1024, min(4096, max(32, _power_of_two(columns))), 8)._replace(stages=1)]
        case "rows_and_columns" if 512 < spaces[0][1] <= 1024:
            # Two rows would be a little faster, but may spill.
            return [Tile(1, 1024, 4, stages=3)]
        case "rows_and_columns":
            return [_warps_abreast(_power_of_two(spaces[0][1]))._replace(stages=3)]
        case "split_columns":
            return [_warps_abreast(_width(spaces[0][1], 256))]
        case "split_transposed":
            return [_filled(2048, _width(spaces[0][1], 256), 8)]
        case "columns" if rows > 64 and columns < 1 << 15:
            # A few partial sums: tall, so that their loads do not wait for each other.
            return [_filled(16 * min(256, _power_of_two(rows)), 16, 16)]
    # Narrow blocks, so that there are enough programs, unless the rows are too few to fill a tile.
    wanted = max(32, _power_of_two(columns // 128), 1024 // _power_of_two(rows))
    return [_filled(1024, min(1024, _power_of_two(columns), wanted), 8)]


def interpreted(schedule: str, spaces: Spaces) -> Tile:
    rows, columns = (_power_of_two(max(sizes)) for sizes in zip(*spaces))
    if schedule not in ("rows", "rows_and_columns"):
        columns = min(columns, INTERPRETED_ELEMENTS)
    stages = int(schedule in ("looped", "rows_and_columns"))
    return Tile(max(1, min(rows, INTERPRETED_ELEMENTS // columns)), columns, stages=stages)


def grid(schedule: str, spaces: Spaces, tile: Tile) -> tuple[int, int, int]:
    counts = [(_ceil_div(rows, tile.rows), _ceil_div(columns, tile.columns)) for rows, columns in spaces]
    if schedule in POINTWISE:
        return sum(down * across for down, across in counts), 1, 1
    if schedule in ("rows", "looped"):
        return counts[0][0], 1, 1
    return counts[0][1], 1 if schedule == "columns" else spaces[1][0], 1

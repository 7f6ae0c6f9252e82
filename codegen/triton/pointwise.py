"""Schedules for kernels that do not reduce: "flat" runs of elements, or "tiled" rows and columns."""

from collections.abc import Iterator
from contextlib import nullcontext

from xdsl.ir import BlockArgument

from ...dialects.access import reads
from ...dialects.indexing import Index, Position, flatten, unflatten, variable
from ...dialects.kernel import KernelOp, Space
from ...dialects.ops import Value, producer, type_of
from ...sharding.sizes import Size, divide
from .body import ALIGNMENT, Body

# Shorter rows than this would leave most of a tile empty.
_MIN_TILED_COLUMNS = 16


def _loads(values: list[Value], index: Index) -> Iterator[tuple[BlockArgument, Position]]:
    pending, seen = [(value, unflatten(index, type_of(value).shape)) for value in values], set()
    while pending:
        value, position = access = pending.pop()
        if access in seen:
            continue
        seen.add(access)
        if isinstance(value, BlockArgument):
            yield value, position
        else:
            pending += [
                (producer(value).operands[read.port], read.position) for read in reads(value, position)
            ]


def _wish(kernel: KernelOp, operand: BlockArgument, position: Position) -> tuple[int, Size] | None:
    """How many columns would suit a load, and how much that matters: 0 is the most."""
    digits = [(d, w) for d, w in flatten(position, type_of(operand).shape).terms if d.base == "element"]
    fastest = next((digit for digit, _ in digits if digit.step == 1), None)
    unit = next((digit for digit, weight in digits if weight == 1), None)
    if fastest is None:
        # One value serves a whole run of elements, so a row of the tile loads it once.
        return None if unit is None else (1, unit.step)
    if unit is not None and unit is not fastest:
        return 0, unit.step
    if operand.index in kernel.info.strided and sum(index != Index() for index in position) > 1:
        inner = [d for index in position for d, _ in index.terms if d.base == fastest.base and d.step == 1]
        return (2, inner[0].extent) if inner else None
    return None


def _tiling(kernel: KernelOp, values: list[Value]) -> tuple[Space, bool] | None:
    """Rows and columns for results of one size, and whether an operand is transposed in them."""
    count = type_of(values[0]).numel
    wishes = [wish for load in _loads(values, variable("element", count)) if (wish := _wish(kernel, *load))]
    for urgency, columns in sorted(wishes, key=lambda wish: wish[0]):
        rows = divide(count, columns)
        if rows is not None and not (isinstance(columns, int) and columns < _MIN_TILED_COLUMNS):
            return Space(rows, columns), urgency == 0
    return None


def _covered(body: Body, space: Space) -> Space:
    """What the tiles must cover."""
    return Space(space.rows, space.columns + ALIGNMENT - 1) if body.should_skew(space) else space


def _tile_count(body: Body, space: Space, is_flat: bool) -> str:
    across = f"tl.cdiv({body.size(space.columns)}, COLUMNS)"
    return across if is_flat else f"tl.cdiv({body.size(space.rows)}, ROWS) * {across}"


def _write_part(body: Body, results: list[int], space: Space, is_flat: bool) -> None:
    rows, columns = map(body.size, space)
    if is_flat:
        body.extents = {"element": space.columns}
        body.line("element = tile * COLUMNS + tl.arange(0, COLUMNS)")
        body.line(f"element_mask = element < {columns}")
        index, offset = variable("element", space.columns), "element"
    else:
        body.extents = {"row": space.rows, "column": space.columns}
        across, body.skewed = f"tl.cdiv({body.size(_covered(body, space).columns)}, COLUMNS)", None
        body.line(f"row = tile // {across} * ROWS + tl.arange(0, ROWS)[:, None]")
        body.line(f"row_mask = row < {rows}")
        if body.should_skew(space):
            body.skewed_columns(space, f"tile % {across} * COLUMNS")
        else:
            body.line(f"column = tile % {across} * COLUMNS + tl.arange(0, COLUMNS)[None, :]")
            body.line(f"column_mask = column < {columns}")
        index, offset = space.index("element"), f"(row * {columns} + column)"
    body.masked = set(body.extents)
    values = [body.kernel.yielded[result] for result in results]
    # All loads come first, since the compiler cannot move one above a store.
    terms = [body.value(value, unflatten(index, type_of(value).shape)) for value in values]
    for result, term in zip(results, terms):
        body.store(result, term, offset, body.masked)


def write_pointwise(body: Body) -> tuple[str, list[Space]]:
    """The schedule, and the space of each part. Results of different sizes get tiles of their own."""
    kernel, parts = body.kernel, {}
    for result, value in enumerate(kernel.yielded):
        parts.setdefault(type_of(value).numel, []).append(result)
    found = [_tiling(kernel, [kernel.yielded[result] for result in part]) for part in parts.values()]
    tilings = [tiling for tiling in found if tiling]
    is_flat = len(tilings) < len(parts)
    spaces = [Space(1, count) for count in parts] if is_flat else [space for space, _ in tilings]
    body.line("tile = tl.program_id(0).to(INDEX)")
    for number, (results, space) in enumerate(zip(parts.values(), spaces)):
        count, is_last = _tile_count(body, _covered(body, space), is_flat), number == len(parts) - 1
        tests = ["tile >= 0"] if number else []
        if not is_last:
            tests.append(f"tile < {count}")
        header = f"if ({') & ('.join(tests)}):" if len(tests) > 1 else f"if {''.join(tests)}:"
        with body.block(header) if tests else nullcontext():
            _write_part(body, results, space, is_flat)
        if not is_last:
            body.line(f"tile -= {count}")
    schedule = "flat" if is_flat else "transposed" if any(turned for _, turned in tilings) else "tiled"
    return schedule, [_covered(body, space) for space in spaces]

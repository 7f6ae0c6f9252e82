"""What a function's bytecode says about the names that it will use."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import NamedTuple


class CodeInfo(NamedTuple):
    """The globals and names that a function's bytecode uses."""

    globals: tuple[str, ...]
    names: frozenset[str]
    # Variables, and offsets of attribute loads, whose value is only ever appended to.
    only_appended: frozenset[str]
    appending_offsets: frozenset[int]
    # Globals with the attributes that are taken of them, such as ("torch", "nn", "functional", "relu").
    chains: tuple[tuple[str, ...], ...]
    # Each `import` as the module's name, with a dot in front for each level, and the names taken from it.
    imports: tuple[tuple[str, tuple[str, ...]], ...]
    # The offsets at which the arguments of torch's assertions are computed.
    assertion_offsets: frozenset[int]
    # Those at which an error is made that is about to be raised.
    raising_offsets: frozenset[int]
    # Whether it may read its callers' variables, or an object's address, memory or attributes unobserved.
    looks_behind: bool
    # The offsets of the calls in `table.get(id(name))`.
    key_offsets: frozenset[int]


def _loads_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_METHOD", "LOAD_ATTR")


def _assertion_offsets(steps: list[dis.Instruction]) -> Iterator[int]:
    for index, step in enumerate(steps):
        if step.opname.startswith("LOAD_") and step.argval in ("_assert", "_check") and step.positions:
            # A call's text starts where that of its function does.
            start = step.positions.lineno, step.positions.col_offset
            for call in steps[index:] if None not in start else ():
                if call.opname == "CALL" and call.positions and call.positions[::2] == start:
                    yield from range(step.offset, call.offset)
                    break


def _raising_offsets(steps: list[dis.Instruction]) -> Iterator[int]:
    """Those of the straight code that ends in a `raise`, from the start of that statement."""
    for index, last in enumerate(steps):
        if last.opname == "RAISE_VARARGS" and last.positions and (line := last.positions.lineno):
            first = last
            for step in reversed(steps[:index]):
                if step.opcode in dis.hasjrel or not step.positions or (step.positions.lineno or 0) < line:
                    break
                first = step
            yield from range(first.offset, last.offset)


def _key_offsets(steps: list[dis.Instruction]) -> Iterator[int]:
    plain = [step for step in steps if step.opname not in ("PRECALL", "PUSH_NULL")]
    for get, function, name, inner, outer in zip(*(plain[start:] for start in range(5))):
        is_lookup = _loads_attribute(get) and get.argval == "get" and function.argval == "id"
        if is_lookup and name.opname.startswith("LOAD_FAST") and inner.opname == outer.opname == "CALL":
            yield from range(name.offset, outer.offset)


_LOOKING_BEHIND = ("f_locals", "hash", "__hash__", "gc", "_base", "_is_view")


def _looks_behind(names: set[str]) -> bool:
    is_raw = "object" in names and not names.isdisjoint(("__getattribute__", "__setattr__", "__repr__"))
    return is_raw or {"builtins", "id"} <= names or not names.isdisjoint(_LOOKING_BEHIND)


@lru_cache(maxsize=4096)
def code_info(code: CodeType) -> CodeInfo:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    appended, read, offsets, chains, imports = set(), set(), set(), [], []
    for index, (step, following) in enumerate(zip(steps, steps[1:])):  # noqa: RUF007
        appends = _loads_attribute(following) and following.argval == "append"
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_FAST"):
            (appended if appends else read).add(step.argval)
        elif step.opname == "LOAD_ATTR" and appends:
            offsets.update(range(step.offset, following.offset))
        if step.opname == "LOAD_GLOBAL" and _loads_attribute(following):
            attributes = takewhile(_loads_attribute, steps[index + 1 : index + 8])
            chains.append((step.argval, *(attribute.argval for attribute in attributes)))
        elif step.opname == "IMPORT_NAME":
            imports.append(("." * steps[index - 2].argval + step.argval, steps[index - 1].argval or ()))
    # `LOAD_NAME` is how the code that `eval` runs reads a global.
    used = [step.argval for step in steps if step.opname.endswith("_GLOBAL") or step.opname == "LOAD_NAME"]
    texts = [constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier()]
    return CodeInfo(
        tuple(dict.fromkeys(used)),
        frozenset((*code.co_names, *texts)),
        frozenset(appended - read),
        frozenset(offsets),
        tuple(dict.fromkeys(chains)),
        tuple(imports),
        frozenset(_assertion_offsets(steps)),
        frozenset(_raising_offsets(steps)),
        _looks_behind(set(code.co_names)),
        frozenset(_key_offsets(steps) if "id" in code.co_names else ()),
    )

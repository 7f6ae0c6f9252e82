"""Reads the text of sizes and types, such as `bf16[batch@dp, (3, 32@tp, 128)] partial[cp]`."""

import json
import re
from collections.abc import Callable
from typing import NoReturn, TypeVar

from ..errors import IRError
from .dtypes import DTYPES
from .formatting import NAME
from .limits import MAX_NESTING, MAX_RANK, MAX_TERMS
from .placement import REDUCTIONS, VARYING, Layout, Part, Placement, at_home
from .sizes import FUNCTIONS, Expr, Shape, Size, call, product, symbol, total
from .tensor_type import TensorType

_T = TypeVar("_T")
_SPACE = re.compile(r"(?:\s++|//[^\n]*+)*+")
_INTEGER = re.compile(r"[0-9]{1,40}")
_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+"')


class TextError(IRError):
    """Malformed text, and the offset at which it goes wrong."""

    def __init__(self, message: str, position: int) -> None:
        super().__init__(message)
        self.position = position


_KEYWORDS = {"partial": Placement("sum"), "varying": VARYING} | {
    f"partial_{kind}": Placement(kind) for kind in REDUCTIONS[1:]
}


class Reader:
    """A recursive-descent reader that starts at an offset of a larger text."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text, self.position, self.depth = text, position, 0

    def fail(self, message: str) -> NoReturn:
        raise TextError(message, self.position)

    def skip_space(self) -> None:
        if space := _SPACE.match(self.text, self.position):
            self.position = space.end()

    def peek(self, token: str) -> bool:
        self.skip_space()
        return self.text.startswith(token, self.position)

    def accept(self, token: str) -> bool:
        if found := self.peek(token):
            self.position += len(token)
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.fail(f"expected '{token}'")

    def match(self, pattern: re.Pattern[str]) -> str | None:
        self.skip_space()
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
            return found.group()
        return None

    def keyword(self, *words: str) -> str | None:
        start = self.position
        if (word := self.match(NAME)) in words:
            return word
        self.position = start
        return None

    def sequence(self, item: Callable[[], _T], closer: str) -> list[_T]:
        """Comma-separated items up to `closer`, the opener having been read."""
        self.depth += 1
        if self.depth > MAX_NESTING:
            self.fail(f"brackets nest more than {MAX_NESTING} deep")
        items: list[_T] = []
        while not self.accept(closer):
            if items and not self.accept(","):
                self.fail(f"expected ',' or '{closer}'")
            items.append(item())
        self.depth -= 1
        return items

    def string(self) -> str:
        text = self.match(_STRING) or self.fail("expected a quoted string")
        try:
            return json.loads(text, strict=False)
        except ValueError:
            self.fail("the string has an escape that JSON does not allow")

    def name(self) -> str:
        return self.string() if self.peek('"') else self.match(NAME) or self.fail("expected a name")

    def size(self) -> Size:
        size = -self._term() if self.accept("-") else self._term()
        while self.peek("+") or self.peek("-"):
            size = size + (self._term() if self.accept("+") or not self.accept("-") else -self._term())
            if isinstance(size, Expr) and len(size.terms) > MAX_TERMS:
                self.fail(f"a size has more than {MAX_TERMS} terms")
        return size

    def _term(self) -> Size:
        factors = [self._factor()]
        while self.accept("*"):
            factors.append(self._factor())
            if len(factors) > MAX_TERMS:
                self.fail(f"a size has more than {MAX_TERMS} factors")
        return product(factors)

    def _factor(self) -> Size:
        if digits := self.match(_INTEGER):
            return int(digits)
        name = self.match(NAME) or self.fail("expected a size: an integer or a symbol")
        if name not in FUNCTIONS or not self.accept("("):
            return symbol(name)
        arguments = self.sequence(self.size, ")")
        if len(arguments) != FUNCTIONS[name][0]:
            self.fail(f"{name} takes {FUNCTIONS[name][0]} arguments")
        if name not in ("min", "max") and arguments[1] == 0:
            self.fail(f"{name} divides by zero")
        return call(name, *arguments)

    def _parts(self, dim: int) -> tuple[str, Placement]:
        parts, axes = [], set()
        while not parts or self.accept("|"):
            factors: list[Size] = []
            cuts = []
            while not factors or self.accept(","):
                factors.append(self.size())
                if self.accept("@"):
                    axes.add(self.name())
                    cuts.append(len(factors) - 1)
            if len(cuts) != 1 or len(axes) != 1:
                self.fail("each part of a factored dimension needs one factor split by the same axis")
            parts.append(Part(product(factors[: cuts[0]]), factors[cuts[0]], product(factors[cuts[0] + 1 :])))
            if any(isinstance(factor, int) and factor < 0 for factor in factors):
                self.fail("a factor is negative")
        self.expect(")")
        return axes.pop(), Placement("split", dim, tuple(parts))

    def tensor_type(self) -> TensorType:
        """A type as written; `TensorType.canonical` checks it against a mesh."""
        dtype = self.keyword(*DTYPES) or self.fail(f"expected an element type: {', '.join(DTYPES)}")
        shape, layout = self.dims_and_marks("[]")
        return TensorType(dtype, shape, layout, bool(self.keyword("pending")))

    def dims_and_marks(self, brackets: str) -> tuple[Shape, Layout]:
        """Sizes with their splits between `brackets`, and then what is partial, varying or on one rank."""
        shape: list[Size] = []
        layout: list[tuple[str, Placement]] = []

        def read_dim() -> None:
            dim = len(shape)
            if dim == MAX_RANK:
                self.fail(f"a tensor has at most {MAX_RANK} dimensions")
            if self.accept("("):
                layout.append(self._parts(dim))
                shape.append(total(part.size for part in layout[-1][1].parts))
            else:
                shape.append(self.size())
            while True:
                if self.accept("@"):
                    axes = self.sequence(self.name, ")") if self.accept("(") else [self.name()]
                    layout.extend((axis, Placement("split", dim)) for axis in axes)
                elif self.keyword("then"):
                    self.expect("(")
                    layout.append(self._parts(dim))
                else:
                    return

        self.expect(brackets[0])
        self.sequence(read_dim, brackets[1])
        others = []
        while word := self.keyword(*_KEYWORDS):
            self.expect("[")
            others += [(axis, _KEYWORDS[word]) for axis in self.sequence(self.name, "]")]
        if self.keyword("on"):
            self.expect("[")
            axis = self.name()
            self.expect("=")
            rank = self.match(_INTEGER) or self.fail("expected a rank along the axis")
            self.expect("]")
            layout.append((axis, at_home(int(rank))))
        return tuple(shape), (*layout, *sorted(others))


def parse_type(text: str) -> TensorType:
    reader = Reader(text)
    tensor = reader.tensor_type()
    reader.skip_space()
    if reader.position != len(text):
        reader.fail("expected the end of the type")
    return tensor

"""Reads `.mlir` text. Whatever is wrong with it, the error is short and gives the place."""

import re
from typing import Any, NoReturn, cast

from xdsl.context import Context
from xdsl.dialects.builtin import IntegerType, ModuleOp
from xdsl.ir import Operation, TypeAttribute
from xdsl.parser import Parser, ParserState
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRTokenKind, StringLiteral

from ..errors import IRError
from ..sharding.formatting import printable
from ..sharding.limits import MAX_ALIAS_CHARACTERS, MAX_INTEGER_BITS
from .func import FuncOp
from .ops import LocatedOp

# A module, a function, a kernel, and an op in it.
MAX_OP_DEPTH = 4
_EXCERPT = 50
_MESSAGE = 400
_ALIAS = re.compile(r"[#!][\w$.-]+")
# Strings are matched too, since "//" in one starts no comment.
_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*+")|(?://[^\n]*+\s*+)++')


class MalformedText(IRError, ParseError):
    """Text that cannot be read. xDSL's drivers know it as a parsing diagnostic."""

    def __str__(self) -> str:
        text: Any = self.span.input.content
        at = min(self.span.start, len(text))
        before = printable(text[max(0, at - _EXCERPT) : at].rpartition("\n")[2].lstrip())
        after = printable(text[at : at + _EXCERPT].partition("\n")[0])
        line, column = text.count("\n", 0, at) + 1 + self.span.line_offset, at - text.rfind("\n", 0, at)
        message = self.msg[:_MESSAGE] + ("..." if len(self.msg) > _MESSAGE else "")
        return f"{self.span.input.name}:{line}:{column}: {message}\n  {before}{after}\n  {' ' * len(before)}^"


class _Lexer(MLIRLexer):
    # xDSL's own pattern keeps hundreds of bytes for each comment, in case it must go back.
    _whitespace_regex = re.compile(r"(?://[^\n]*+|\s++)*+", re.ASCII)
    # xDSL's own pattern takes exponential time to refuse a string that is never closed.
    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"')


class _Parser(Parser):
    def __init__(self, context: Context, text: str, name: str) -> None:
        super().__init__(context, "", name)
        self._parser_state, self.depth = ParserState(_Lexer(Input(text, name))), 0
        self._alias_lengths: dict[str, int] = {}

    # A few characters of each of the next three could otherwise stand for gigabytes.

    def _parse_alias_def(self) -> None:
        start = self.pos
        super()._parse_alias_def()
        text = _COMMENT.sub(r"\1", self.lexer.input.content[start : self.pos])
        name, *used = _ALIAS.findall(text)
        self._alias_lengths[name] = len(text.rstrip()) + sum(self._alias_lengths.get(x, 0) for x in used)
        if self._alias_lengths[name] > MAX_ALIAS_CHARACTERS:
            self.raise_error(f"an alias stands for at most {MAX_ALIAS_CHARACTERS} characters", start)

    def _parse_builtin_dense_attr(self) -> NoReturn:
        self.raise_error("no op takes a dense attribute")

    def _parse_optional_integer_or_float_type(self) -> TypeAttribute | None:
        found = super()._parse_optional_integer_or_float_type()
        if isinstance(found, IntegerType) and found.bitwidth > MAX_INTEGER_BITS:
            self.raise_error(f"an integer has at most {MAX_INTEGER_BITS} bits")
        return found

    def parse_optional_str_literal(self) -> str | None:
        """Read a string. xDSL prints what is not ASCII as escapes, and would read those back as bytes."""
        if (token := self._parse_optional_token(MLIRTokenKind.BYTES_LIT)) is None:
            return super().parse_optional_str_literal()
        return StringLiteral(token.span.start, token.span.end, token.span.input).bytes_contents.decode()

    def parse_operation(self) -> Operation:
        start, self.depth = self.pos, self.depth + 1
        if self.depth > MAX_OP_DEPTH:
            self.raise_error(f"ops nest more than {MAX_OP_DEPTH} deep")
        op = super().parse_operation()
        self.depth -= 1
        if isinstance(op, LocatedOp):
            op.written = cast(Any, self.lexer.input), start
        else:
            is_plain = not (self.depth or op.operands or op.results or op.successors)
            if not is_plain or [len(r.blocks) for r in op.regions] != [1] or op.regions[0].block.args:
                self.raise_error("a module stands at the top, with one block and nothing else", start)
        return op

    def _get_op_by_name(self, name: str) -> type[Operation]:
        found = super()._get_op_by_name(name)
        if found is not ModuleOp and not issubclass(found, LocatedOp):
            self.raise_error(f"there is no op {name} here")
        return found

    def functions(self) -> ModuleOp:
        try:
            module = self.parse_module()
        except ParseError:
            raise
        except RecursionError:
            self.raise_error("the text nests too deeply")
        except Exception as error:  # xDSL refuses some malformed text with Python's own errors.
            self.raise_error(f"cannot read this: {error or type(error).__name__}")
        names = set()
        for op in module.ops:
            if not isinstance(op, FuncOp) or (name := op.properties.get("sym_name")) in names:
                message = "a module holds only sw.func ops, each with a name of its own"
                self.raise_error(message, op.written[1] if isinstance(op, LocatedOp) and op.written else 0)
            names.add(name)
        return module


def read_module(context: Context, text: str, name: str) -> ModuleOp:
    try:
        return _Parser(context, text, name).functions()
    except ParseError as error:
        raise MalformedText(error.span, error.msg) from None

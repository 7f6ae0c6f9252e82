"""`shardwright-opt`: runs passes on `.mlir` files, as `xdsl-opt` does. It starts without torch."""

import argparse
import codecs
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import IO

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.utils.exceptions import ArgSpecParseError, DiagnosticException, ParseError
from xdsl.utils.target import Target
from xdsl.xdsl_opt_main import xDSLOptMain

from ..codegen.host import write_host_program
from ..codegen.triton.kernels import module_source
from ..dialects.sw import dialect, functions, parse_module
from ..errors import ShardwrightError
from ..passes.fuse.fuse import FusePass
from ..passes.pipeline import LowerPass
from ..passes.registry import all_passes
from ..sharding.json_file import read_at_most
from ..sharding.limits import MAX_MLIR_BYTES


def _lowered(module: ModuleOp, lowering: LowerPass) -> ModuleOp:
    """The module with every function lowered, so that a target can be asked for with no passes."""
    for func in functions(module):
        if not func.info.partitioned:
            lowering.run(func)
    module.verify()
    return module


@dataclass(frozen=True)
class PythonTarget(Target):
    """The host program. It has kernels if `sw-lower` or `sw-fuse` made some."""

    name = "python"

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        for func in functions(_lowered(module, LowerPass(fuse=False))):
            output.write(f"# {func.symbol!r}\n{write_host_program(func).source}")


@dataclass(frozen=True)
class TritonTarget(Target):
    """The kernels alone."""

    name = "triton"

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        for func in functions(_lowered(module, LowerPass(fuse=False))):
            FusePass().run(func)
            func.verify()
            output.write(f"# {func.symbol!r}\n{module_source(write_host_program(func).kernels)}")


def _constant(value: type) -> Callable[[], type]:
    return lambda: value


class OptMain(xDSLOptMain):
    def register_all_dialects(self) -> None:
        self.ctx.load_dialect(Builtin)
        self.ctx.load_dialect(dialect())

    def register_all_passes(self) -> None:
        for name, rewrite in all_passes().items():
            self.register_pass(name, _constant(rewrite))

    def register_all_targets(self) -> None:
        super().register_all_targets()
        self.available_targets = {"mlir": self.available_targets["mlir"]}
        self.available_targets.update(
            {target.name: _constant(target) for target in (PythonTarget, TritonTarget)}
        )

    def register_all_arguments(self, arg_parser: argparse.ArgumentParser) -> None:
        super().register_all_arguments(arg_parser)
        arg_parser.prog = "shardwright-opt"

    def get_input_stream(self) -> tuple[IO[bytes], str]:
        stream, _ = super().get_input_stream()
        with stream:
            content = read_at_most(stream, MAX_MLIR_BYTES + 1)
        if len(content) > MAX_MLIR_BYTES:
            raise ShardwrightError(f"{self.get_input_name()} is larger than {MAX_MLIR_BYTES >> 20} MiB.")
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise ShardwrightError(
                f"{self.get_input_name()}:{line}: this is not UTF-8.\n  Save the file as UTF-8."
            ) from None
        return BytesIO(text.replace("\r\n", "\n").replace("\r", "\n").encode()), "mlir"

    def parse_chunk(self, chunk: IO[bytes], file_extension: str, start_offset: int = 0) -> ModuleOp:
        return parse_module(chunk.read().decode(), self.get_input_name())

    def apply_passes(self, prog: ModuleOp) -> None:
        if not self.args.disable_verify:
            prog.verify()
        try:
            super().apply_passes(prog)
        except ShardwrightError as error:
            # As a diagnostic, --verify-diagnostics prints it and goes on.
            raise (
                error if isinstance(error, DiagnosticException) else DiagnosticException(str(error))
            ) from None


def _driver(arguments: Sequence[str] | None) -> OptMain:
    try:
        return OptMain("Runs Shardwright's passes on a .mlir file.", arguments)
    except (ValueError, ArgSpecParseError) as error:
        raise ShardwrightError(f"{error}\n  The passes are: {', '.join(all_passes())}.") from None


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        _driver(arguments).run()
    except (ShardwrightError, ParseError, DiagnosticException, OSError) as error:
        print(f"error: {error}".rstrip(), file=sys.stderr)
        return 1
    except RecursionError:
        print("error: the input nests too deeply.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

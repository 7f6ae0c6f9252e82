"""docs/dialect.md is current, and its examples are true."""

import re
import runpy
import shlex
from pathlib import Path

from shardwright.sharding.mesh import Mesh
from shardwright.sharding.syntax import parse_type
from shardwright.tools.opt import main

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "dialect.md").read_text()


def test_the_tables_are_those_of_the_code():
    assert runpy.run_path(DOCS / "generate.py")["generated"](PAGE) == PAGE, "run python docs/generate.py"


def test_the_types_can_be_read():
    types = re.findall(r"(?m)^\| `(b?f\d+\[.*?)` \|", PAGE.replace("\\|", "|"))
    assert len(types) > 5
    for text in types:
        parse_type(text).canonical(Mesh(("dp", "tp", "pp"), (2, 2, 2)))


def test_the_commands_run(tmp_path, monkeypatch, capsys):
    program, excerpt, *_ = re.findall(r"(?s)```mlir\n(.*?)```", PAGE)
    monkeypatch.chdir(tmp_path)
    Path("mlp.mlir").write_text(program)
    for command in re.findall(r"(?m)^shardwright-opt (.*)", PAGE):
        assert main(shlex.split(command)) == 0
    printed = capsys.readouterr().out
    assert all(line in printed for line in [*excerpt.splitlines(), "def forward", "@triton.jit"])

"""Seeded mutations of our own `.mlir` and plan files. `python tests/support/fuzz.py` runs a long sweep.

Each mutant is accepted or gets a message with its place. What the verifier accepts, the passes lower.
"""

import argparse
import ast
import contextlib
import json
import random
import re
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import torch
from cases import mlp
from random_ir import random_function
from xdsl.rewriter import Rewriter

import shardwright as sw
from shardwright.codegen.host import write_host_program
from shardwright.dialects.attributes import tensor_attr
from shardwright.dialects.ops import type_of
from shardwright.dialects.primitive import PRIMITIVES
from shardwright.dialects.sw import functions, parse_module, print_module
from shardwright.passes.pipeline import LowerPass
from shardwright.passes.registry import all_passes

TESTS = Path(__file__).parents[1]
PLAN = TESTS / "samples" / "v1-plan.json"
STAGED_PLAN = TESTS / "samples" / "v1-staged-plan.json"
MESH = {"dp": 2, "tp": 2}
NAME = "mutant"
HANG_SECONDS = 10

TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*"|[%!#@$]?[\w.]+|\s+|.', re.DOTALL)
NUMBERS = [
    "0",
    "1",
    "2",
    "3",
    "7",
    "16",
    "-1",
    "n",
    "n - 128",
    "div(n, n - 128)",
    "rank_tp",
    "1e400",
    "9" * 30,
]
PIECES = [
    *"@tp @dp @(dp,tp) @(tp,dp) partial[tp] partial_max[dp] partial_avg[dp] varying[dp] varying[tp]".split(),
    *["on[pp = 1]", "@_microbatch", "partial[_microbatch]", "{home = 1}", '"0 r0 1"', '"weights"'],
    *"pending none true nan [] {} () <f32[]> $0 $9.9 #float32 ^bb0: %0#1 -> loc(unknown) i32 //".split(),
    *[
        "\0",
        "\ufeff",
        "é",
        '"\\u12"',
        '"\\ff"',
        '"',
        "\\",
        "\n",
        "(" * 3000,
        "{" * 3000,
        "[" * 3000,
        "9" * 5000,
    ],
]
VALUES = [None, True, 0, -1, 2, 0.5, 1e400, 10**400, "", "all", "é\n", [], [[]], {}, {"size": 2}, "none"]
VALUES += ["data", "fsdp", "tensor", "sequence", "auto", "float16", "int8", "Tensor", "a100"]
VALUES += [
    "pipeline",
    "expert",
    "context",
    "1f1b",
    "zero-bubble",
    "f32[16, 8] on[dp = 1]",
    "f32[8] on[tp = 7]",
]
VALUES += ["f32[16, 8@tp]", "f32[(2, 8@tp), 8]", "f32[(3@tp | 13@tp)]", "f32[16@dp]", "f32[n]", "f32[8@tp]"]


def mlir_samples():
    texts = [path.read_text() for path in sorted(TESTS.rglob("*.mlir")) if "invalid" not in path.name]
    chunks = [re.sub(r"(?m)^\s*//.*\n", "", chunk) for text in texts for chunk in text.split("// -----")]
    return [chunk for chunk in chunks if "sw.func" in chunk]


def _kind(token):
    if token.lstrip("-").isdigit():
        return "number"
    if token.startswith("sw."):
        return "op"
    return "dtype" if re.fullmatch(r"b?[fi]\d+|bool", token) else token[0] if token[0] in '%"@' else "other"


def mutated(text, rng):
    """One change: mostly a token for another of its kind, which gets past the parser."""
    lines, tokens = text.splitlines(keepends=True), TOKEN.findall(text)
    move = rng.random()
    if move < 0.2:
        first, second = rng.randrange(len(lines)), rng.randrange(len(lines))
        line = lines.pop(first) if move < 0.15 else lines[first]
        return "".join(lines[:second] + ([line] if move > 0.1 else []) + lines[second:]) or " "
    kinds = [*map(_kind, tokens)]
    kind = rng.choice(sorted(set(kinds)))
    at = rng.choice([index for index, other in enumerate(kinds) if other == kind])
    if move < 0.7:
        more = {
            "number": NUMBERS,
            "op": [f"sw.{name}" for name in PRIMITIVES],
            "dtype": ["bf16", "i8", "c64", "f8e4m3"],
        }
        same = sorted({token for token, other in zip(tokens, kinds) if other == kind})
        old, new = tokens[at], rng.choice(same + more.get(kind, []))
        everywhere = move < 0.35
        tokens = [new if i == at or (everywhere and t == old) else t for i, t in enumerate(tokens)]
    elif move < 0.9:
        tokens[at] += " " + rng.choice(PIECES)
    else:
        del tokens[at : at + rng.choice([1, 1, 5, len(tokens)])]
    return "".join(tokens) or " "


def retyped(text):
    """With each result's type as it is now inferred, so that a change travels on through the function."""
    with contextlib.suppress(Exception):
        module = parse_module(text)
        for func in functions(module):
            for op in func.block.ops:
                for result, tensor in zip(op.results, op.infer_result_types(func.mesh)):
                    if tensor != type_of(result):
                        Rewriter.replace_value_with_new_type(result, tensor_attr(tensor))
        return print_module(module)
    return text


def _first_pass(func, rng):
    name = rng.choice(sorted(all_passes()))
    takes_axis = "axis" in all_passes()[name].__dataclass_fields__
    options = {"axis": rng.choice(func.mesh.axes or ["dp"])} if takes_axis else {}
    is_slow = name == "sw-auto" and len(func.block.ops) > 8
    return (
        None
        if is_slow or all_passes()[name].required_fields() - set(options)
        else all_passes()[name](**options)
    )


def check_mlir(text, rng):
    try:
        module = parse_module(text, NAME)
        module.verify()
    except sw.ShardwrightError as error:
        assert re.match(rf"{NAME}:\d+", str(error)) and len(str(error)) < 3000, (
            f"no place, or too long: {error}"
        )
        return "refused"
    printed = print_module(module)
    again = parse_module(printed)
    assert print_module(again) == printed, "it does not survive printing"
    for func in functions(again):
        # A pass may refuse a function that it does not suit, but it may not break one.
        with contextlib.suppress(sw.ShardwrightError):
            if rewrite := _first_pass(func, rng):
                rewrite.run(func)
        func.verify()
    for func in functions(module):
        LowerPass(fuse=rng.random() < 0.5).run(func)
        func.verify()
        ast.parse(write_host_program(func).source)
    return "accepted"


def planned_model():
    return torch.nn.Sequential(*(mlp(bias=True) for _ in range(3)))


def mutated_plan(text, rng):
    if rng.random() < 0.3:
        return mutated(text, rng)
    record = json.loads(text)
    tables = [record, *(x for x in (*record.values(), *record["axes"].values()) if isinstance(x, dict))]
    for table in rng.choices(tables, k=rng.choice([1, 1, 2])):
        key = rng.choice(
            [*table, rng.choice(["memory", "param_dtype", "own_batches", "{0..999999999}", "0.0.bias"])]
        )
        if rng.random() < 0.15:
            table.pop(key, None)
        else:
            table[key] = rng.choice(VALUES)
    return json.dumps(record)


def check_plan(text, rng):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, NAME)).write_text(text)
        try:
            sw.explain(planned_model(), MESH, path, example_inputs=torch.ones(4, 8)).save_plan(path)
        except sw.ShardwrightError as error:
            assert str(error).startswith((str(path), f"cannot read {path}")), f"no place: {error}"
            assert len(str(error)) < 3000, "the message is too long"
            return "refused"
        sw.explain(planned_model(), MESH, path, example_inputs=torch.ones(4, 8))
    return "accepted"


def mutant(kind, seed, samples):
    rng = random.Random(f"{kind} {seed}")
    if kind == "plan":
        return mutated_plan((STAGED_PLAN if seed % 3 == 2 else PLAN).read_text(), rng), rng
    is_random = seed % 2
    text = random_function(rng) if is_random else rng.choice(samples)
    for _ in range(rng.choice([0, 0, 1] if is_random else [1, 1, 1, 2, 3])):
        text = mutated(text, rng)
    return retyped(text) if rng.random() < 0.7 else text, rng


class Hang(BaseException):
    pass


def _give_up(*_):
    raise Hang(f"no answer in {HANG_SECONDS} s of CPU time")


def sweep(kind, seeds):
    """How many mutants had each outcome, and the traceback of each seed that failed."""
    outcomes, failures, samples = Counter(), {}, mlir_samples()
    before = signal.signal(signal.SIGVTALRM, _give_up)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_VIRTUAL, HANG_SECONDS)
        try:
            outcomes[{"mlir": check_mlir, "plan": check_plan}[kind](*mutant(kind, seed, samples))] += 1
        except (Exception, Hang):
            failures[seed] = traceback.format_exc(-3)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)
    return outcomes, failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mlir", type=int, default=10000, help="how many .mlir mutants")
    parser.add_argument("--plan", type=int, default=2000, help="how many plan mutants")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    options, failed = parser.parse_args(), False
    for kind in ("mlir", "plan"):
        outcomes, failures = sweep(kind, range(options.start, options.start + vars(options)[kind]))
        by_place = {re.findall(r"File .*", trace)[-1]: seed for seed, trace in failures.items()}
        for seed in by_place.values():
            (path := Path(tempfile.gettempdir(), f"mutant-{seed}.{kind}")).write_text(
                mutant(kind, seed, mlir_samples())[0]
            )
            print(f"{path}:\n{failures[seed][:1500]}")
        print(
            f"{kind}: {outcomes['accepted']} accepted, {outcomes['refused']} refused, {len(failures)} failed"
        )
        failed |= bool(failures)
    sys.exit(failed)

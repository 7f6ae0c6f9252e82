"""`shardwright`: explains a plan, measures a machine, or runs the demo."""

import argparse
import io
import math
import os
import re
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ..errors import ShardingError, ShardwrightError
from ..sharding.hardware import Hardware, find_hardware
from ..sharding.limits import MAX_GLOBAL_ROWS, MAX_SEARCHED_RANKS
from ..sharding.roles import AUTO, ROLES, Role

if TYPE_CHECKING:
    from ..api.reporting.report import Report
    from .subjects import Subject

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def _bytes(text: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*(?:e\d{1,2})?) *([a-z]*)", text.strip().lower())
    if not found or found[2] not in _UNITS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Write, for example, 40GiB, 80GB or 5e9")
    return int(float(found[1]) * _UNITS[found[2]])


def _count(text: str, most: float = math.inf) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    if int(text) > most:
        raise argparse.ArgumentTypeError(f"{text} is more than the limit of {most}")
    return int(text)


def _pairs(text: str, example: str) -> dict[str, str]:
    items = [[part.strip() for part in item.split("=")] for item in text.split(",")]
    if any(len(item) != 2 or not all(item) for item in items) or len({item[0] for item in items}) < len(
        items
    ):
        raise argparse.ArgumentTypeError(f"cannot read {text!r}. Name each axis once, as in {example}")
    return {axis: value for axis, value in items}


def _mesh(text: str) -> dict[str, int]:
    return {axis: _count(size) for axis, size in _pairs(text, "dp=32,tp=8").items()}


def _roles_or_path(text: str) -> dict[str, Role] | str:
    if text == "auto" or os.path.exists(text):
        return text
    roles = _pairs(text, "dp=fsdp,tp=tensor. A plan is that, auto, or a file that exists")
    for role in roles.values():
        if role not in ROLES:
            raise argparse.ArgumentTypeError(f"{role!r} is not a role. The roles are {', '.join(ROLES)}")
    return {axis: ROLES[name] for axis, name in roles.items()}


def _plan(options: argparse.Namespace) -> tuple[Any, int | None]:
    """The plan, and the memory limit if there is no planner to take it."""
    from ..api.plans import Auto, entry_by_hand

    roles = dict.fromkeys(options.mesh, AUTO) if options.plan == "auto" else options.plan
    axes = [] if isinstance(roles, str) else [axis for axis, role in roles.items() if role == AUTO]
    if options.data is not None and not axes:
        raise ShardingError("--data is for axes whose role is auto.\n  Leave it out.")
    if isinstance(roles, str):
        return roles, options.memory
    plan = [entry_by_hand(axis, role) for axis, role in roles.items() if role != AUTO]
    if not axes:
        return plan, options.memory
    if options.data is None:
        data = ["dp"] if "dp" in axes else []
    else:
        data = [axis for axis in options.data.split(",") if axis]
    return [*plan, Auto(*axes, memory=options.memory, data=data)], None


def _require_one_way_to_a_mesh(options: argparse.Namespace) -> None:
    if (options.ranks is None) != (options.global_rows is None):
        raise ShardingError("--ranks and --global-rows go together.\n  Give both, or give --mesh.")
    given = {"--mesh": options.mesh, "--plan": options.plan != "auto", "--rows": options.rows}
    given |= {"--data": options.data is not None, "--batch": options.batch != "local"}
    for flag in (flag for flag, value in given.items() if value and options.ranks):
        raise ShardingError(f"with --ranks, what {flag} says is chosen for you.\n  Leave one of them out.")


def _on_best_mesh(
    options: argparse.Namespace, subject: "Subject", hardware: Hardware, settings: dict[str, Any]
) -> tuple["Report", str]:
    from ..api.meshes import MeshSearch
    from ..api.reporting.advice import advice_of

    search = MeshSearch(subject.module, subject.inputs, hardware, settings)
    memory = hardware.memory_bytes if options.memory is None else options.memory
    simulated, sketched = search.run(options.ranks, options.global_rows, memory)
    work = options.global_rows * (search.tokens or 1), "tokens" if search.tokens else "rows"
    written = {"device": "cpu" if hardware.name == "cpu" else "cuda", "outputs": settings["outputs"]}
    return simulated[0].report, advice_of(simulated, sketched, work, written)


def _explain(options: argparse.Namespace) -> None:
    from ..passes import progress

    _require_one_way_to_a_mesh(options)
    hardware = find_hardware(options.hardware)
    with progress.shown():
        progress.note("loading")
        from ..api.explain import explain
        from .subjects import load_subject

        plan, memory = _plan(options)
        subject = load_subject(options.model, options.input, options.rows or 1, options.length, options.dtype)
        settings: dict[str, Any] = {
            "batch": options.batch,
            "kernels": options.kernels or ("aten" if hardware.name == "cpu" else "triton"),
            "outputs": options.outputs or ("loss" if subject.has_loss else "whole"),
        }
        progress.note("tracing")
        if options.ranks:
            report, *advice = _on_best_mesh(options, subject, hardware, settings)
        else:
            settings |= {"example_inputs": subject.inputs, "hardware": hardware, "memory": memory}
            report, advice = explain(subject.module, options.mesh or None, plan, **settings), []
    print(report, *advice, sep="\n")
    for path, save in ((options.html, report.save_html), (options.save_plan, report.save_plan)):
        if path is not None:
            save(path)
            print(f"Wrote {path}", file=sys.stderr)


def _calibrate(options: argparse.Namespace) -> None:
    from .calibrate import calibrate

    calibrate(options.output, options.ranks)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("shardwright", description="Plans and explains sharded PyTorch models.")
    commands = parser.add_subparsers(dest="command", required=True)
    explain = commands.add_parser("explain", help="predict a model's memory, traffic and time on a mesh")
    explain.set_defaults(run=_explain)
    add = explain.add_argument
    add("model", help="a Hugging Face name, folder or config.json, or module:factory")
    add("--mesh", type=_mesh, default={}, help="sizes by name, outermost first: dp=32,tp=8")
    add("--ranks", type=partial(_count, most=MAX_SEARCHED_RANKS), help="choose a mesh of so many ranks")
    add("--global-rows", type=partial(_count, most=MAX_GLOBAL_ROWS), help="with --ranks: all rows of a step")
    roles = f"roles by axis ({', '.join(ROLES)}): dp=fsdp,tp=tensor"
    add("--plan", type=_roles_or_path, default="auto", help=f"auto (the default), a plan file, or {roles}")
    add("--memory", type=_bytes, help="the limit for each rank: 40GiB")
    add("--data", metavar="AXES", help="the auto axes along which ranks pass their own batches (default: dp)")
    add("--hardware", default="h100", help="h100 (the default), a100, local, or a file from calibrate")
    add("--rows", type=_count, help="rows in the batch that a rank passes (default: 1)")
    add("--length", type=_count, help="tokens in a row (default: 2048, or the model's limit)")
    add(
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]TYPE",
        help="an input of your own: 'f32[8, 16]'",
    )
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="(default: the model's own)")
    add("--batch", choices=("local", "global"), default="local", help="(default: local)")
    add("--kernels", choices=("triton", "aten"), help="(default: triton, unless the hardware is a CPU)")
    add("--outputs", choices=("loss", "whole", "sharded"), help="(default: loss, if the model takes labels)")
    add("--html", metavar="PATH", help="write the report as one page")
    add("--save-plan", metavar="PATH", help="write the plan as JSON")
    calibrate = commands.add_parser("calibrate", help="measure this machine, for --hardware local")
    calibrate.set_defaults(run=_calibrate)
    calibrate.add_argument("--ranks", type=_count, help="(default: one for each GPU, or 2 on the CPU)")
    calibrate.add_argument("-o", "--output", metavar="PATH", help="write the profile here instead")
    commands.add_parser("demo", help="fine-tune GPT-2 on two ranks, beside eager and FSDP2", add_help=False)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if arguments[:1] == ["demo"]:
            from . import demo

            return demo.main(arguments[1:]) or 0
        options = _parser().parse_args(arguments)
        options.run(options)
        sys.stdout.flush()
    except ShardwrightError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Trains each architecture of transformers' catalogue, shrunk, for two steps beside eager.

python tests/support/model_sweep.py [--kinds KIND ...] [--plans PLAN ...] [--results FILE] [NAME ...]
"""

import argparse
import copy
import gc
import json
import logging
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import ranks
import torch
import torch.distributed as dist
import transformers as hf
from catalogue import (
    ARCHITECTURES,
    CAUSAL,
    KINDS,
    OTHER,
    VISION_LANGUAGE,
    NotShrunkError,
    build,
    loss,
    seed_all,
)
from huggingface_hub import constants
from mixtures import counting_sends
from reference import assert_same_gradients, assert_same_outputs, plan_for, whole
from safetensors.torch import load_file
from torch.utils._pytree import tree_map_only

import shardwright as sw
from shardwright.frontend.errors import UntraceableError

# "single" compiles on one process, "eager" only shrinks, and "files" loads and exports the weights.
# "expert" is for mixtures alone.
MESHES = {"fsdp": {"dp": 2}, "data": {"ddp": 2}, "tensor": {"tp": 2}, "single": None, "eager": None}
MESHES |= {"files": {"dp": 2}, "expert": {"ep": 2}, "pipeline": {"pp": 2}}
# From the best to the worst. An architecture counts as its worst plan.
OUTCOMES = ("shrunk", "whole", "fallback", "refused", "wrong", "not shrunk")
WHOLE_TARGETS = {CAUSAL: 0.97, VISION_LANGUAGE: 0.5, OTHER: 0.95}
STEPS = 2
# A whole model's sums, taken in another order, and then an update by them.
TOLERANCE = 5e-4


class FallbackLog(logging.Handler):
    """Collects the line and the reason of each module that runs eagerly."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.reasons = []

    def emit(self, record):
        for error in record.args or ():
            if isinstance(error, UntraceableError):
                file = error.origin.file.rpartition("site-packages/")[2]
                self.reasons.append(f"{file}:{error.origin.line}: {error.cause.splitlines()[0]}")


def forward_and_backward(model, batch, seed):
    # Ranks share the seed, so that they drop the same layers.
    seed_all(seed)
    model.zero_grad()
    output = model(**copy.deepcopy(batch))
    loss(output).backward()
    return output


def average_gradients(replicas):
    for parameters in zip(*(replica.parameters() for replica in replicas)):
        if gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]:
            for parameter in parameters:
                parameter.grad = sum(gradients) / len(replicas)


def train_beside_eager(mesh, model, make_batch, **options):
    """Compare each step's outputs and gradients. Along a data axis each rank has its own batch."""
    has_own_batch = mesh is not None and mesh.mesh_dim_names not in (("tp",), ("pp",))
    rank, count = (mesh.get_rank(), mesh.size()) if has_own_batch else (0, 1)
    replicas = [copy.deepcopy(model) for _ in range(count)]
    sw.compile(model, mesh, plan_for(mesh) if mesh else (), **options)
    for step in range(STEPS):
        batches = [make_batch(step + STEPS * index) for index in range(count)]
        expected = [forward_and_backward(*pair, step) for pair in zip(replicas, batches)]
        average_gradients(replicas)
        assert_same_outputs(forward_and_backward(model, batches[rank], step), expected[rank], TOLERANCE)
        assert_same_gradients(model, replicas[rank], TOLERANCE)
        gradients = [p.grad for p in replicas[0].parameters() if p.grad is not None and p.numel()]
        largest = max(float(gradient.abs().max()) for gradient in gradients)
        for trained in (model, *replicas):
            torch.optim.SGD(trained.parameters(), lr=0.01 / max(largest, 1.0)).step()


def assert_round_trip(mesh, model, folder, plan):
    """The files of `save_pretrained` fill a sharded model, and `export` gives them back."""
    with torch.device("meta"):
        sharded = type(model)(copy.deepcopy(model.config)).to(model.dtype)
    if not mesh.get_rank():
        model.save_pretrained(folder / "saved")
    dist.barrier()
    sw.materialize(sw.compile(sharded, mesh, plan), folder / "saved")
    saved, left_out = load_file(folder / "saved/model.safetensors"), model._keys_to_ignore_on_save or ()
    for name, tensor in sharded.state_dict().items():
        assert name in left_out or torch.equal(whole(tensor), model.state_dict()[name]), name
    sw.export(sharded, folder / "exported")
    torch.testing.assert_close(load_file(folder / "exported/model.safetensors"), saved, rtol=0, atol=0)


def files_verdict(mesh, model, folder):
    try:
        assert_round_trip(mesh, model, Path(folder), plan_for(mesh))
    except sw.ShardwrightError as error:
        if type(model).from_pretrained(Path(folder, "saved"), output_loading_info=True)[1]["missing_keys"]:
            return "shrunk", ["transformers cannot load these files either"]
        return "refused", [f"{type(error).__name__}: {error}"]
    except Exception:
        return "wrong", [traceback.format_exc(limit=-4)]
    return "shrunk", []


def verdict(mesh, model, make_batch):
    """The outcome of training on this rank, and what explains it."""
    logger, log = logging.getLogger("shardwright"), FallbackLog()
    logger.handlers, logger.propagate, sends = [log], False, counting_sends()
    try:
        train_beside_eager(mesh, model, make_batch)
    except sw.ShardwrightError as error:
        return "refused", [f"{type(error).__name__}: {error}", *log.reasons]
    except Exception:
        return "wrong", [traceback.format_exc(limit=-4), *log.reasons]
    if mesh is not None and mesh.mesh_dim_names == ("ep",) and not mesh.get_rank():
        print(f"{type(model).__name__}: {'tokens travel' if sends else 'experts are gathered'}", flush=True)
    return "fallback" if log.reasons else "whole", log.reasons


def is_mixture(name):
    config = hf.CONFIG_MAPPING[name]
    parts = [config, *config.sub_configs.values()]
    return any(
        "expert" in field.lower()
        for part in parts
        for field in dir(part)
        if field[0] != "_" and field != "set_experts_implementation"
    )


def worst(verdicts):
    return max(verdicts, key=lambda item: OUTCOMES.index(item[0]))


def in_float64(make_batch, seed):
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, make_batch(seed))


def examine(name, plan, on_built=lambda: None):
    try:
        model, make_batch = build(name)
    except NotShrunkError as error:
        frame = traceback.extract_tb(error.__cause__.__traceback__)[-1]
        reason = " ".join(str(error).split())[:200]
        return "not shrunk", [f"{reason} ({Path(frame.filename).name}:{frame.lineno})"]
    on_built()
    if plan == "eager":
        return "shrunk", []
    if plan == "files":
        with tempfile.TemporaryDirectory() as folder:
            return worst(ranks.on_ranks(MESHES[plan], files_verdict, model, folder))
    if plan == "single":
        return verdict(None, model, make_batch)
    found = worst(ranks.on_ranks(MESHES[plan], verdict, model, make_batch))
    if found[0] == "wrong" and "AssertionError: gradient of" in found[1][0]:
        # Rounding may move a maximum or a ReLU to the other side of its kink. In float64 that is very rare.
        outcome, details = worst(
            ranks.on_ranks(MESHES[plan], verdict, model.double(), partial(in_float64, make_batch))
        )
        print(f"{name} ({plan}): a gradient differs in float32, and in float64 the verdict is {outcome}")
        return found if outcome == "wrong" else (outcome, details)
    return found


def _examine_in_child(pipe, name, plan, gigabytes):
    os.setpgrp()
    resource.setrlimit(resource.RLIMIT_DATA, (gigabytes << 30, gigabytes << 30))
    try:
        pipe.send(examine(name, plan, on_built=lambda: pipe.send(None)))
    except BaseException:
        pipe.send(("wrong", [traceback.format_exc(limit=-2)]))
    os._exit(0)


def examine_in_isolation(name, plan, seconds, gigabytes):
    """`examine` in a process of its own, so that a model that hangs or crashes costs only its own verdict."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_examine_in_child, args=(sender, name, plan, gigabytes))
    child.start()
    sender.close()
    failure = "not shrunk"
    try:
        while receiver.poll(seconds):
            if (found := receiver.recv()) is not None:
                return found
            failure = "wrong"
        return failure, [f"no result in {seconds} s"]
    except EOFError:
        return failure, ["the process died"]
    finally:
        try:
            os.killpg(child.pid, signal.SIGKILL)
        except ProcessLookupError:
            child.kill()
        child.join()


def warm_up():
    """Import what every model needs, once, before the forks."""
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(logging.CRITICAL)
    torch.set_num_threads(1)
    train_beside_eager(None, *build("llama"))
    gc.freeze()


def read_results(path):
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {(row["name"], row["plan"]): (row["outcome"], row["details"]) for row in map(json.loads, lines)}


def sweep(names, options):
    """By name, the verdict of the worst plan. Each new one is appended to the results file."""
    known, verdicts = read_results(options.results), {}
    for name in names:
        for plan in (plan for plan in options.plans if plan != "expert" or is_mixture(name)):
            if (name, plan) not in known or known[name, plan][0] in options.again:
                start = time.monotonic()
                outcome, details = examine_in_isolation(name, plan, options.seconds, options.gigabytes)
                known[name, plan] = outcome, details
                print(f"{name} ({plan}): {outcome}, {time.monotonic() - start:.1f} s", flush=True)
                if options.results:
                    row = {"name": name, "plan": plan, "outcome": outcome, "details": details}
                    with options.results.open("a") as file:
                        print(json.dumps(row), file=file)
            verdicts[name] = worst([verdicts.get(name, known[name, plan]), known[name, plan]])
            if verdicts[name][0] == "not shrunk":
                break
    return verdicts


def summarize(verdicts):
    """Print what did not compile whole, by cause, and the counts of each kind."""
    for outcome in ("not shrunk", "fallback", "refused", "wrong"):
        names_by_cause = defaultdict(list)
        for name, (found, details) in verdicts.items():
            for detail in dict.fromkeys(details if outcome == "fallback" else details[:1]):
                if found == outcome:
                    names_by_cause[detail].append(name)
        for cause, names in sorted(names_by_cause.items(), key=lambda item: -len(item[1])):
            print(f"{outcome}: {', '.join(names)}: {cause}")
    for kind in KINDS:
        counts = Counter(found for name, (found, _) in verdicts.items() if ARCHITECTURES[name][0] == kind)
        if trained := counts.total() - counts["not shrunk"]:
            print(
                f"{kind}: {trained} train in eager, {counts['whole']} compile whole "
                f"({counts['whole'] / trained:.0%}, target {WHOLE_TARGETS[kind]:.0%}), "
                f"{counts['fallback']} are right with the fallback, {counts['refused']} refused, "
                f"{counts['wrong']} wrong; {counts['not shrunk']} not shrunk"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES), help="model types")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument(
        "--plans",
        nargs="+",
        choices=MESHES,
        default=["fsdp", "data", "tensor", "expert", "pipeline", "files"],
    )
    parser.add_argument("--results", type=Path, help="a file to keep the verdicts in, and to resume from")
    parser.add_argument("--again", nargs="+", choices=OUTCOMES, default=(), help="kept outcomes to repeat")
    parser.add_argument("--seconds", type=int, default=600, help="for one model under one plan")
    parser.add_argument("--gigabytes", type=int, default=6, help="for one process")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in ARCHITECTURES]:
        parser.error(f"transformers {hf.__version__} has no model type {', '.join(unknown)}")
    # A large model on a busy machine outlasts the tests' limit, and would count as a hang.
    ranks.TIMEOUT_SECONDS = options.seconds
    warm_up()
    verdicts = sweep([name for name in options.names if ARCHITECTURES[name][0] in options.kinds], options)
    summarize(verdicts)
    return int(any(outcome in ("refused", "wrong") for outcome, _ in verdicts.values()))


if __name__ == "__main__":
    os.environ["SHARDWRIGHT_CACHE"], constants.HF_HUB_OFFLINE = "off", True
    # So that the model's own processes end too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    sys.exit(main())

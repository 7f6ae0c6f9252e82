"""At every stage of a real model, the verifier objects to a collective that is missing or altered."""

import re
from functools import cache, partial

import pytest
import torch
from mixtures import mixture
from models import gpt2, llama, text_batch
from mutants import mutants

import shardwright as sw
from shardwright.dialects.sw import functions, parse_module
from shardwright.passes.lower import bucket
from shardwright.passes.stages import STAGES
from shardwright.sharding.sizes import may_be_equal
from shardwright.sharding.syntax import Reader

MESH = {"dp": 2, "tp": 2}


@pytest.fixture(scope="module")
def reports():
    fsdp = sw.FSDP("dp", keep_gathered=False, param_dtype=torch.bfloat16)
    sequence = llama(num_hidden_layers=1), MESH, [fsdp, sw.TensorParallel("tp", sequence=True)]
    options = {"example_inputs": text_batch(16, 32), "kernels": "triton"}
    peak = sw.explain(*sequence, example_inputs=text_batch(16, 32), float8=True).peak_bytes
    uneven = gpt2(n_layer=1, n_embd=72, n_head=9), MESH, [sw.FSDP("dp"), sw.TensorParallel("tp")]
    wide = llama(num_hidden_layers=1, vocab_size=4096), MESH, uneven[2]
    routed = mixture("mixtral", num_hidden_layers=1), MESH, [sw.ExpertParallel("dp"), sw.TensorParallel("tp")]
    staged = llama(num_hidden_layers=1), MESH | {"pp": 2}, [*uneven[2], sw.PipelineParallel("pp", 2)]
    makers = {
        "llama": partial(sw.explain, *sequence, float8=True, memory=peak - 1, **options),
        "wide": partial(sw.explain, *wide, example_inputs=text_batch(8, 32), outputs="loss"),
        "gpt2": partial(sw.explain, *uneven, batch="global", **options),
        "mixture": partial(sw.explain, *routed, example_inputs=text_batch(4, 8)),
        "staged": partial(sw.explain, *staged, example_inputs=text_batch(4, 8), outputs="loss"),
    }
    return cache(lambda name: makers[name]())


def is_finished_later(op):
    """Whether it is a reshard that only another reads, which reaches the same layout from any other."""
    user = op.results[0].get_user_of_unique_use()
    if user is not None and user.name == "sw.average":
        user = user.results[0].get_user_of_unique_use()
    return user is not None and op.name == user.name == "sw.reshard"


def accepts(func):
    try:
        func.verify()
    except sw.ShardwrightError:
        return False
    return True


@pytest.mark.parametrize(
    ("model", "stage"),
    [
        ("llama", "final"),
        *(
            pytest.param("llama", stage, marks=pytest.mark.slow)
            for stage in STAGES
            if stage not in ("import", "chunk-loss", "route-tokens", "cut-stages", "final")
        ),
        pytest.param("wide", "chunk-loss", marks=pytest.mark.slow),
        pytest.param("mixture", "route-tokens", marks=pytest.mark.slow),
        pytest.param("staged", "cut-stages", marks=pytest.mark.slow),
        *(("gpt2", stage) for stage in ("plan", "decompose-reshards", "partition", "final")),
    ],
)
@pytest.mark.parametrize("alterations", [1, pytest.param(None, marks=pytest.mark.slow)])
def test_every_mutant_is_refused(reports, model, stage, alterations):
    (func,) = functions(parse_module(reports(model).ir(stage)))
    assert accepts(func)
    changes = mutants(func, alterations)
    verdicts = [(what, accepts(mutant)) for op, what, mutant in changes if not is_finished_later(op)]
    assert len(verdicts) > 50 and [what for what, is_accepted in verdicts if is_accepted] == []


@pytest.mark.parametrize(
    ("left", "right", "known", "expected"),
    [
        ("8*n", "7*n", {}, False),
        ("8*n", "7*n + 7", {}, False),
        ("8*n", "64", {}, False),
        ("8*n*m", "7*n*m", {}, False),
        ("8*n", "15*div(n, 2)", {}, False),
        ("8*chunk(n, 2, rank_tp)", "7*chunk(n, 2, rank_tp)", {"rank_tp": 0}, False),
        ("8*n", "8*m", {"n": 4, "m": 6}, False),
        ("8*n", "8*m", {"n": 4, "m": 4}, True),
        ("8*n", "24*div(n, 3)", {}, True),
        ("n", "4096*div(n, 4096)", {}, True),
        ("n*m", "k", {}, True),
    ],
)
def test_which_counts_a_reshape_may_equate(left, right, known, expected):
    assert may_be_equal(Reader(left).size(), Reader(right).size(), known) == expected


@pytest.mark.parametrize("purpose", ["parameter", "gradient"])
def test_a_collective_that_forgets_its_purpose_is_refused(reports, purpose):
    text, count = re.subn(
        rf', purpose = "{purpose}", of = \[[^]]*\]', "", reports("llama").ir("partition"), count=1
    )
    (func,) = functions(parse_module(text))
    assert count == 1 and not accepts(func)


def test_a_pass_that_drops_an_all_reduce_is_named(monkeypatch):
    def merge(self, ops):
        self.done.update(ops)
        for op in ops:
            self.bind(op, self.operands(op)) if op.name == "sw.all_reduce" else self.copy(op)

    monkeypatch.setattr(bucket._Bucketer, "merge", merge)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8, bias=False))
    plan = sw.TensorParallel("tp", {"0": "colwise", "2": "rowwise"})
    with torch.no_grad(), pytest.raises(sw.ShardwrightError, match="the pass sw-bucket left invalid IR"):
        sw.explain(model, {"tp": 2}, plan, example_inputs=torch.ones(4, 8))

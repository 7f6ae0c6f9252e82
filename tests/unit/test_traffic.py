"""Collectives and bytes, counted from the compiled program, so that a regression shows without timing."""

from collections import Counter

import pytest
import torch
from cases import Program
from models import gpt2, llama, text_batch
from torch import nn
from torch.distributed.tensor import Shard

import shardwright as sw

ROWS, LENGTH, WIDTH = 4, 12, 64
ACTIVATION_BYTES = ROWS * LENGTH * WIDTH * 4
FAMILIES = {
    "llama": lambda layers: llama(num_hidden_layers=layers),
    "gpt2": lambda layers: gpt2(n_layer=layers),
}


def report_of(model, plan, batch=None, **options):
    mesh = {entry.axis: 2 for entry in plan}
    return sw.explain(model, mesh, plan, example_inputs=batch or text_batch(), outputs="loss", **options)


def sent_by_kind(report):
    sent = Counter()
    for call in report.collectives:
        sent[call.kind] += call.bytes
    return sent


def parameter_bytes(parameters):
    return sum(parameter.nbytes for parameter in parameters)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_layer_costs_four_all_reduces(family):
    one, three = (report_of(FAMILIES[family](layers), [sw.TensorParallel("tp")]) for layers in (1, 3))
    assert {call.kind for call in three.collectives} == {"all_reduce"}
    assert len(three.collectives) - len(one.collectives) == 2 * 4
    assert sent_by_kind(three) - sent_by_kind(one) == {"all_reduce": 2 * 4 * ACTIVATION_BYTES}


@pytest.mark.parametrize("length", [1, 16, 1024])
def test_uneven_heads_cost_no_more_collectives_on_a_few_tokens(length):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 4096, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3}
    batch = {"input_ids": torch.ones(1, length, dtype=torch.long)}
    with torch.no_grad():
        report = sw.explain(llama(**sizes).eval(), {"tp": 2}, sw.TensorParallel("tp"), example_inputs=batch)
    # The embedding, the layer's two, and the logits.
    assert [call.kind for call in report.collectives] == ["all_reduce"] * 3 + ["all_gather"]


@pytest.mark.parametrize("family", FAMILIES)
def test_sequence_parallelism_sends_the_same_bytes(family):
    plan = [sw.TensorParallel("tp", sequence=True)]
    one, three = (report_of(FAMILIES[family](layers), plan) for layers in (1, 3))
    added = sent_by_kind(three) - sent_by_kind(one)
    assert added["reduce_scatter"] == added["all_gather"] == 2 * 2 * ACTIVATION_BYTES
    # What is left is the gradients of the norms' weights and of the biases on sequence shards.
    assert added.total() - 2 * 4 * ACTIVATION_BYTES <= 2 * 6 * WIDTH * 4
    norms = [
        line for line in three.ir("propagate").splitlines() if "sw.rsqrt" in line or "sw.layer_norm " in line
    ]
    assert len(norms) == 7 and all(f"[{ROWS}, {LENGTH}@tp, " in line for line in norms)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_vocabulary_stays_split(family):
    report = report_of(FAMILIES[family](1), [sw.TensorParallel("tp")])
    tables = [tensor for tensor in report.layouts.values() if tensor.shape[0] in (96, 97)]
    assert tables and all(tensor.axes_of(0) == ("tp",) for tensor in tables)
    # The embedding, the head's input gradient, the layer's four, and three numbers a token for the loss.
    assert sent_by_kind(report).total() == 6 * ACTIVATION_BYTES + 3 * ROWS * LENGTH * 4


def test_fsdp_sends_each_parameter_twice_or_three_times():
    model = llama()
    half = parameter_bytes(model.parameters()) // 2
    kept = report_of(model, [sw.FSDP("dp")])
    assert sent_by_kind(kept) == {"all_gather": half, "reduce_scatter": half} and len(kept.collectives) == 2
    # The embedding's backward does not read the table.
    again = half - model.get_input_embeddings().weight.nbytes // 2
    assert sent_by_kind(report_of(model, [sw.FSDP("dp", keep_gathered=False)]))["all_gather"] == half + again


def test_frozen_parameters_send_no_gradients():
    model = llama().requires_grad_(False)
    trained = parameter_bytes(model.model.layers[1].mlp.requires_grad_().parameters())
    assert sent_by_kind(report_of(model, [sw.FSDP("dp")]))["reduce_scatter"] == trained // 2
    assert sent_by_kind(report_of(model, [sw.DataParallel("dp")])) == {"all_reduce": trained}


def test_hybrid_sharding_scatters_before_it_averages():
    model = llama()
    calls = report_of(model, [sw.DataParallel("a"), sw.FSDP("b")]).collectives
    half = parameter_bytes(model.parameters()) // 2
    expected = [("all_gather", ("b",), half), ("reduce_scatter", ("b",), half), ("all_reduce", ("a",), half)]
    assert [(call.kind, call.axes, call.bytes) for call in calls] == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_data_axis_collectives_do_not_depend_on_the_batch(family):
    plan = [sw.FSDP("dp", bucket_bytes=20_000, keep_gathered=False), sw.TensorParallel("tp")]
    model, orders = FAMILIES[family](2), set()
    for rows, length in [(4, 12), (1, 5), (3, 40)]:
        calls = report_of(model, plan, text_batch(rows, length)).collectives
        orders.add(tuple((call.kind, call.bytes) for call in calls if call.axes == ("dp",)))
    assert len(orders) == 1


def test_causal_and_grouped_attention_are_recovered():
    ids = text_batch()["input_ids"]
    report = report_of(llama(), [], {"input_ids": ids, "labels": ids, "use_cache": False})
    lines = [line for line in report.ir("final").splitlines() if "sw.attention" in line]
    assert len(lines) == 4 and all("causal = true" in line for line in lines)
    assert all(f"f32[{ROWS}, 2, {LENGTH}, 16]" in line for line in lines if "backward" in line)
    assert "causal = true" not in report_of(llama(), []).ir("final")


def test_inference_has_no_backward():
    with torch.no_grad():
        report = report_of(llama(), [sw.FSDP("dp")])
    assert "sw.backward" not in report.ir("import") and set(sent_by_kind(report)) == {"all_gather"}


FACTORIES = {
    "empty": lambda x: torch.empty(x.shape).zero_(),
    "zeros": lambda x: torch.zeros(x.shape),
    "ones": lambda x: x.new_ones(x.shape),
    "full": lambda x: torch.full_like(x, 3),
    "arange": lambda x: torch.arange(x.numel()).view(x.shape),
    "rand": lambda x: torch.rand(x.shape),
    "randn": lambda x: torch.randn_like(x),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_factories_make_only_their_shard(name):
    """Here one dimension is split over two axes."""

    def forward(m):
        return torch.cat([m.weight, FACTORIES[name](m.weight)], 1).exp().sum()

    module = Program(forward, weight=nn.Parameter(torch.randn(24, 5)))
    mesh, plan = {"a": 2, "b": 3}, [sw.TensorParallel(axis, {"weight": Shard(0)}) for axis in "ab"]
    sw.check(module, mesh, plan, example_inputs=())
    report = sw.explain(module, mesh, plan, example_inputs=())
    results = [line.rpartition(" : ")[2] for line in report.ir("partition").splitlines()]
    assert not any("[24" in types or "[120" in types for types in results)
    assert max(call.tensor_bytes for call in report.collectives) == 4


def test_norm_weights_between_large_matrices_travel_together():
    def tiny_collectives(layers):
        with torch.device("meta"):
            model = llama(hidden_size=4096, intermediate_size=8192, num_hidden_layers=layers)
        report = report_of(model, [sw.FSDP("dp", keep_gathered=False)])
        return Counter(call.kind for call in report.collectives if call.tensor_bytes < 1 << 20)

    assert tiny_collectives(1) == tiny_collectives(3) == {"all_gather": 2, "reduce_scatter": 1}

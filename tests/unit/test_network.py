"""The model of a cluster's links follows NCCL's algorithms."""

import json

import pytest
import torch
import transformers as hf

import shardwright as sw
from shardwright.sharding.costs import Link, Network
from shardwright.sharding.hardware import PROFILES, find_hardware
from shardwright.sharding.mesh import Mesh

NETWORK = Network(Link(10.0, 1000.0, 1.0), Link(30.0, 50.0, 5.0), node_ranks=8)


def link(kind="all_gather", **sizes):
    return NETWORK.link(Mesh(tuple(sizes), tuple(sizes.values())), "dp", kind)


def test_a_ring_over_nodes_has_a_card_for_each_of_its_ranks_in_a_node():
    assert link(dp=8).bandwidth == 1000
    assert link(dp=64).bandwidth == 8 * 50
    assert link(dp=64, tp=2).bandwidth == 4 * 50
    assert link(dp=64, tp=8).bandwidth == 50


def test_a_rings_latency_grows_with_its_hops_and_a_trees_with_their_logarithm():
    assert link(dp=2).latency == 10
    assert link(dp=8).latency == 10 + 6 * 1
    assert link(dp=64).latency == 30 + 56 * 1 + 6 * 5
    tree = [link("all_reduce", dp=ranks).latency for ranks in (64, 128, 256)]
    assert tree[2] - tree[1] == tree[1] - tree[0] == 2 * 5


def test_an_all_to_all_leaves_by_the_senders_own_card():
    assert link("all_to_all", dp=16).bandwidth == pytest.approx(50 * 15 / 8)


def test_a_hardware_file_without_hops_gets_the_usual_ones(tmp_path):
    PROFILES["h100"].save(path := tmp_path / "old.json")
    record = json.loads(path.read_text())
    for name in ("within_node", "between_nodes"):
        del record["network"][name]["hop"]
    path.write_text(json.dumps(record))
    assert find_hardware(path) == PROFILES["h100"]


def llama_8b(layers, ranks):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "vocab_size": 128256}
    config = hf.LlamaConfig(**sizes, num_key_value_heads=8, num_hidden_layers=layers, use_cache=False)
    with torch.device("meta"):
        model, ids = hf.LlamaForCausalLM(config).bfloat16(), torch.zeros(2, 8192, dtype=torch.long)
    batch, plan = {"input_ids": ids, "labels": ids}, sw.FSDP("dp")
    return sw.explain(model, {"dp": ranks}, plan, example_inputs=batch, outputs="loss")


def test_a_layer_of_llama_8b_makes_three_calls_and_loses_little_on_128_gpus():
    short, long, wide = llama_8b(6, 8), llama_8b(10, 8), llama_8b(10, 128)
    assert len(long.collectives) - len(short.collectives) == 4 * 3
    assert len(wide.collectives) == len(long.collectives)
    assert 1 < wide.step_seconds / long.step_seconds < 1.05

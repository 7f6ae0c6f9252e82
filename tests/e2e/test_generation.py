"""`generate` under tensor parallelism: eager's tokens, a cache that stays split, and no compile per token."""

import copy

import pytest
import torch
import transformers as hf
from models import build
from ranks import on_ranks

import shardwright as sw


def generate(model, batch, tokens, **options):
    options |= {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
    return model.generate(**batch, **options, return_dict_in_generate=True)


def compiles(model):
    return sum(module.forward.compiles for module in model.modules())


def check_greedy(mesh, model, batch, most_compiles):
    eager = copy.deepcopy(model.eval())
    sw.compile(model, mesh, [sw.TensorParallel("tp")])
    for tokens in (4, 14):
        result = generate(model, batch, tokens)
        assert torch.equal(result.sequences, generate(eager, batch, tokens).sequences)
        assert compiles(model) <= most_compiles
    cache = result.past_key_values
    for part in (getattr(cache, name, cache) for name in ("self_attention_cache", "cross_attention_cache")):
        for tensor in (tensor for layer in part.layers for tensor in (layer.keys, layer.values)):
            assert tensor.placements[0].is_shard(1) and tensor.to_local().shape[1] < tensor.shape[1]
    return eager


def check_tiny(mesh, name, most_compiles):
    model, batch = build(name)
    # Prompts of two lengths, padded on the left.
    batch = {key: batch[key][:2, -7:].flip(1) for key in ("input_ids", "attention_mask")}
    eager = check_greedy(mesh, model, batch, most_compiles)
    beams = [generate(module, batch, 5, num_beams=2).sequences for module in (model, eager)]
    assert torch.equal(*beams)


@pytest.mark.parametrize(
    ("name", "most_compiles"), [("nine heads", 2), pytest.param("t5", 4, marks=pytest.mark.slow)]
)
def test_greedy_and_beam_search(name, most_compiles):
    build(name)
    on_ranks({"tp": 2}, check_tiny, name, most_compiles)


@pytest.mark.download
def test_distilgpt2():
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    batch = tokenizer("A compiler is a program that", return_tensors="pt")
    on_ranks({"tp": 2}, lambda mesh: check_greedy(mesh, model, batch, 2) and None)

"""Masks stay structured: attention gives eager's answer, and makes no tensor that is square in the length."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from models import bert, decoder, llama, text_batch
from reference import assert_same_gradients, assert_same_step
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardwright as sw
from shardwright.runtime.ops import masks

LENGTH = 37


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(masks, "CPU_BLOCK", 4)


class Squares(TorchDispatchMode):
    def __init__(self, length):
        super().__init__()
        self.length, self.found = length, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = [x for x in tree_leaves(result) if torch.is_tensor(x)]
        self.found += [op for x in tensors if list(x.shape).count(self.length) > 1]
        return result


def ones(n):
    return torch.ones(n, n, dtype=torch.bool)


# Each takes the queries' and the keys' positions, and a number for each token of each row.
MASKS = {
    "left padding": lambda i, j, x: (j <= i) & (x[:, None, None] > 0),
    "a window": lambda i, j, x: (j <= i) & (i - j < 9),
    "both ways": lambda i, j, x: (i - j).abs() <= 6,
    "chunks": lambda i, j, x: (i // 10 == j // 10) & (i >= j),
    "documents": lambda i, j, x: (x[:, None, :, None] == x[:, None, None]) & ones(len(i)).tril(),
    "a prefix": lambda i, j, x: (j <= i) | (x[:, None, None] == 0),
    "a shifted triangle": lambda i, j, x: ~ones(len(i) + 3).triu(3)[: len(i), : len(i)],
    "a transposed triangle": lambda i, j, x: ones(len(i)).triu().T,
    "a window for each head": lambda i, j, x: (j <= i) & (i - j <= torch.tensor([2, 20])[:, None, None]),
    "odd and even": lambda i, j, x: (i % 2 == 0) ^ (j % 3 == 0),
    "distances": lambda i, j, x: torch.where(j <= i, (j - i) * 0.25, -math.inf),
    "the least float": lambda i, j, x: torch.where(
        (j > i) | (x[:, None, None] == 3), torch.finfo(torch.float32).min, 0.0
    ),
}


class Attends(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.qkv, self.mask = nn.Linear(8, 48), mask

    def forward(self, x, numbers):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        at = torch.arange(x.shape[1])
        mask = self.mask(at[:, None], at, numbers)
        return F.scaled_dot_product_attention(q, k, v, mask if mask.dim() != 3 else mask[None])


def inputs(length):
    return torch.randn(3, length, 8), (torch.arange(length) + torch.tensor([[0], [5], [11]])) // 11


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_gives_eagers_answer_and_nothing_square(name):
    eager = Attends(MASKS[name])
    model = sw.compile(copy.deepcopy(eager))
    for length in (LENGTH, 7, 29):
        assert_same_step(model, eager, *inputs(length))
    with Squares(29) as squares:
        model(*inputs(29)).sum().backward()
    assert squares.found == []
    assert sw.explain(eager, example_inputs=inputs(LENGTH)).dense_masks == []


def test_a_mask_that_is_passed_in_stays_dense_and_is_listed():
    eager, mask = Attends(lambda i, j, x: x), torch.rand(3, 1, LENGTH, LENGTH) < 0.7
    assert_same_step(sw.compile(copy.deepcopy(eager)), eager, inputs(LENGTH)[0], mask)
    report = sw.explain(eager, example_inputs=(inputs(LENGTH)[0], mask))
    assert [found.bytes for found in report.dense_masks] == [4 * mask.numel()]
    assert "square in the length" in str(report)


class AttendsInItsLoop(nn.Module):
    def __init__(self, is_made_each_time):
        super().__init__()
        self.layers, self.is_made_each_time = (
            nn.ModuleList(nn.Linear(8, 24) for _ in range(6)),
            is_made_each_time,
        )

    def forward(self, x, numbers):
        at, mask = torch.arange(x.shape[1]), None
        for layer in self.layers:
            if mask is None or self.is_made_each_time:
                mask = MASKS["left padding"](at[:, None], at, numbers)
            q, k, v = layer(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
            x = x + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        return x


@pytest.mark.parametrize("is_made_each_time", [False, True])
def test_a_mask_that_equal_layers_hand_on(is_made_each_time):
    eager = AttendsInItsLoop(is_made_each_time)
    assert_same_step(sw.compile(copy.deepcopy(eager)), eager, *inputs(LENGTH))
    source = sw.explain(eager, example_inputs=inputs(LENGTH)).source
    assert source.count("ops.tiled_attention(") == source.count("ops.tiled_attention_backward(") == 6


def test_a_masks_input_may_be_overwritten_before_backward():
    eager = Attends(MASKS["documents"])
    model, (x, numbers) = sw.compile(copy.deepcopy(eager)), inputs(LENGTH)
    losses = [module(x, numbers).square().sum() for module in (model, eager)]
    numbers.zero_()
    sum(losses).backward()
    assert_same_gradients(model, eager)


def packed():
    batch = text_batch(2, LENGTH)
    positions = torch.stack([torch.arange(LENGTH) % 15, torch.arange(LENGTH) % 9])
    return {"input_ids": batch["input_ids"], "labels": batch["input_ids"], "position_ids": positions}


MODELS = {
    "padded": (lambda: llama(use_cache=False), lambda: text_batch(4, LENGTH)),
    "packed": (lambda: llama(use_cache=False), packed),
    "window": (lambda: decoder("mistral", sliding_window=7), lambda: text_batch(4, LENGTH)),
    "encoder": (bert, lambda: text_batch(4, 29)),
}


@pytest.mark.parametrize("name", MODELS)
def test_transformers_masks_are_recovered(name):
    eager, batch = MODELS[name][0](), MODELS[name][1]()
    model = sw.compile(copy.deepcopy(eager))
    assert_same_step(model, eager, **batch)
    with Squares(batch["input_ids"].shape[1]) as squares:
        model(**batch).loss.backward()
    assert squares.found == []


def computed(formula, operands, rows, length):
    bands = masks.Mask(formula, operands).bands(rows, length, length)
    return [(len(band.rows), len(band.queries), len(t.keys), t.kind) for band in bands for t in band.tiles]


def test_hidden_blocks_are_skipped_and_a_mask_of_ones_is_one_causal_call():
    at, real = torch.arange(64), torch.ones(2, 1, 1, 64, dtype=torch.bool)
    operands = [at.view(1, 1, 1, -1), at.view(1, 1, -1, 1), real]
    assert computed(["and", ["le", 0, 1], 2], operands, 2, 64) == [(2, 64, 64, masks.CAUSAL)]
    window = ["and", ["le", 0, 1], ["lt", ["sub", 1, 0], 3]]
    tiles = computed(window, [*operands, torch.tensor(8)], 1, 64)
    assert sum(queries * keys for _, queries, keys, _ in tiles) <= 64 * (8 + 4)


def test_eight_times_the_length_takes_at_most_eight_times_the_memory():
    def peak(length):
        with torch.device("meta"):
            model, ids = llama(use_cache=False), torch.ones(1, length, dtype=torch.long)
        batch = {"input_ids": ids, "attention_mask": ids.clone(), "labels": ids}
        return sw.explain(model, example_inputs=batch, outputs="loss").peak_bytes

    assert peak(32768) <= 8 * peak(4096)

"""A loss whose logits are not returned gives eager's answer from a few of their rows at a time."""

import copy

import pytest
import torch
import torch.nn.functional as F
from cases import Program
from models import decoder, llama, text_batch
from reference import TOLERANCE, assert_close, assert_same_gradients, plan_for
from torch import nn
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from transformers.trainer_pt_utils import LabelSmoother

import shardwright as sw
from shardwright.passes.analysis import logits as analysis
from shardwright.passes.fuse import align
from shardwright.passes.lower import chunk_loss
from shardwright.runtime.ops import widened

ENTRIES, WIDTH = 97, 8


@pytest.fixture(autouse=True)
def _small_sizes(monkeypatch):
    monkeypatch.setattr(analysis, "LEAST_ENTRIES", 90)
    monkeypatch.setattr(chunk_loss, "LEAST_ROWS", 16)


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def picked(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1, 1)


# Each loss, and how often the output layer's products run.
LOSSES = {
    "mean": (flat, 3),
    "sum": (lambda x, y: flat(x, y, reduction="sum") / 7, 3),
    "smoothed": (lambda x, y: flat(x, y, label_smoothing=0.1), 3),
    "class weights": (lambda x, y: flat(x, y, weight=torch.arange(ENTRIES) / 9.0), 3),
    "capped": (lambda x, y: flat((x / 3).tanh() * 3, y), 3),
    "shifted": (lambda x, y: flat(x[:, :-1], y[:, 1:]), 3),
    "capped and shifted": (lambda x, y: flat(((x / 3).tanh() * 3).float()[:, :-1].contiguous(), y[:, 1:]), 3),
    "classes second": (lambda x, y: F.cross_entropy(x.transpose(1, 2), y), 3),
    "each of classes second": (lambda x, y: F.cross_entropy(x[:, :-1].mT, y[:, 1:], reduction="none"), 4),
    "a padded vocabulary": (lambda x, y: flat(x[..., :96], y), 3),
    "with a z-loss": (lambda x, y: flat(x, y) + 0.1 * x.logsumexp(-1).square().mean(), 3),
    "the trainer's smoother": (lambda x, y: LabelSmoother(0.1)({"logits": x}, y, shift_labels=True), 3),
    "each token's": (lambda x, y: flat(x, y, reduction="none"), 4),
    "preferences": (lambda x, y: F.logsigmoid(picked(x, y).mean(1).diff()).sum(), 4),
    "squared": (lambda x, y: flat(x, y) ** 2, 4),
    "a clipped gradient": (lambda x, y: Clipped.apply(flat(x, y)), 4),
}


class Tied(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.table, self.head, self.loss = nn.Embedding(ENTRIES, WIDTH), nn.Linear(WIDTH, ENTRIES), loss
        self.head.weight = self.table.weight

    def forward(self, ids, labels):
        return self.loss(self.head(self.table(ids).tanh()), labels)


def batch(rows=3, length=23):
    found = text_batch(rows, length)
    return found["input_ids"], found["labels"]


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


def step(model, inputs, factor=2.5):
    model.zero_grad()
    loss = model(*inputs)
    (loss.sum() * factor).backward()
    return loss


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_eagers_and_never_holds_the_logits(name):
    eager = Tied(LOSSES[name][0])
    model = sw.compile(copy.deepcopy(eager))
    for inputs in (batch(), batch(4, 21), batch(2, 3), batch(5, 19)):
        assert_close(step(model, inputs), step(eager, inputs))
        assert_same_gradients(model, eager)
    with Largest() as seen, FlopCounterMode(display=False) as counter:
        step(model, batch(4, 21))
    assert seen.elements <= 4 * 21 * ENTRIES / 3
    assert counter.get_total_flops() <= LOSSES[name][1] * 2 * 4 * 21 * ENTRIES * WIDTH


@pytest.mark.parametrize("name", ["smoothed", "capped and shifted", "preferences"])
@pytest.mark.parametrize("mesh", [{"dp": 2, "tp": 2}, {"cp": 2, "tp": 2}], ids=str)
def test_with_a_split_vocabulary(name, mesh):
    plan = plan_for(mesh, {"table": Shard(0)})
    sw.check(Tied(LOSSES[name][0]), mesh, plan, example_inputs=batch(4, 35))
    report = sw.explain(Tied(LOSSES[name][0]), mesh, plan, example_inputs=batch(4, 35))
    assert report.ir("chunk-loss").count("sw.matmul") >= 8


def test_ranks_whose_batches_need_no_chunks_gather_as_those_that_do():
    mesh = {"dp": 2, "cp": 2, "tp": 2}
    plan = [sw.FSDP("dp", keep_gathered=False, bucket_bytes=0), *plan_for(mesh, {"table": Shard(0)})[1:]]
    sw.check(Tied(flat), mesh, plan, example_inputs=batch(2, 6))
    short, long = (sw.explain(Tied(flat), mesh, plan, example_inputs=batch(4, n)) for n in (6, 60))
    sent = [
        [(call.phase, call.kind) for call in r.collectives if call.axes == ("dp",)] for r in (short, long)
    ]
    assert sent[0] == sent[1] and short.ir().count("sw.matmul") < long.ir().count("sw.matmul")


def test_logits_that_are_returned_stay_whole():
    eager = Tied(lambda x, y: x * flat(x, y))
    model = sw.compile(copy.deepcopy(eager))
    assert_close(step(model, batch()), step(eager, batch()))
    assert_same_gradients(model, eager)


def test_logits_that_broadcast_against_themselves_before_a_slice():
    eager = Tied(lambda x, y: (x[:, None] - x[None])[:, :, :-1].logsumexp(-1).mean())
    model = sw.compile(copy.deepcopy(eager))
    assert_close(step(model, batch()), step(eager, batch()))
    assert_same_gradients(model, eager)


def test_a_learned_temperature_before_the_shift():
    eager = Tied(None)
    eager.loss = Program(
        lambda m, x, y: flat((x * m.heat)[:, :-1], y[:, 1:]), heat=nn.Parameter(torch.tensor(0.7))
    )
    model = sw.compile(copy.deepcopy(eager))
    assert_close(step(model, batch()), step(eager, batch()))
    assert_same_gradients(model, eager)
    with Largest() as seen:
        step(model, batch())
    assert seen.elements <= 3 * 23 * ENTRIES / 3


def test_labels_whose_shape_differs_from_the_inputs_in_all_but_its_product():
    eager = Tied(lambda x, y: flat(x, y, label_smoothing=0.1))
    model = sw.compile(copy.deepcopy(eager), dynamic=True)
    ids, labels = batch(4, 6)
    for inputs in ((ids, labels), (ids, labels.reshape(3, 8))):
        assert_close(step(model, inputs), step(eager, inputs))
        assert_same_gradients(model, eager)


def test_a_second_backward_gives_the_gradients_again():
    eager = Tied(flat)
    model = sw.compile(copy.deepcopy(eager))
    for module in (model, eager):
        loss = module(*batch())
        (3 * loss).backward(retain_graph=True)
        (2 * loss).backward()
    assert_same_gradients(model, eager)


def test_fp16_gradients_get_the_scalers_scale_before_they_can_underflow():
    eager = Tied(lambda x, y: flat(x.float(), y) * 1e-7)
    model = sw.compile(copy.deepcopy(eager))
    for module in (model, eager):
        with torch.autocast("cpu", torch.float16):
            loss = module(*batch())
        (loss * 2.0**24).backward()
    assert eager.head.bias.grad.abs().min() > 0
    assert_same_gradients(model, eager, tolerance=5e-3)


@pytest.mark.parametrize("kernels", ["aten", "triton"])
def test_gemmas_capped_logits(kernels):
    sizes = {"hidden_size": 16, "head_dim": 8, "num_hidden_layers": 1, "intermediate_size": 16}
    eager, inputs = decoder("gemma2", **sizes, final_logit_softcapping=2.0), text_batch(2, 17)
    model = sw.compile(copy.deepcopy(eager), outputs="loss", kernels=kernels)
    for module in (model, eager):
        module(**inputs).loss.backward()
    assert_same_gradients(model, eager)


@pytest.mark.parametrize(
    ("kernels", "dtype", "entries", "share"),
    [
        ("aten", torch.float32, 131072, 0.2),
        # A kernel writes a chunk's gradient beside it, where ATen writes over it.
        ("triton", torch.float32, 131072, 0.25),
        ("triton", torch.bfloat16, 131072, 0.3),
        ("triton", torch.float16, 131072, 0.3),
        # The weight is padded, and so is the sum of its gradient.
        ("triton", torch.bfloat16, 131071, 0.3),
    ],
)
def test_the_activations_of_a_large_vocabulary_are_a_fraction_of_its_logits(
    monkeypatch, kernels, dtype, entries, share
):
    monkeypatch.undo()
    with torch.device("meta"):
        model = llama(vocab_size=entries, hidden_size=512, use_cache=False).to(dtype)
        ids = torch.ones(1, 16384, dtype=torch.long)
    batch = {"input_ids": ids, "labels": ids}
    report = sw.explain(model, example_inputs=batch, outputs="loss", kernels=kernels)
    assert report.memory["activations"] <= share * 16384 * entries * dtype.itemsize


def test_kernels_keep_the_chunks_of_a_loss_that_is_written_as_a_loop():
    def forward(m, x, labels):
        return sum(F.cross_entropy(m.head(a), b) for a, b in zip(x.chunk(16), labels.chunk(16)))

    with torch.device("meta"):
        model = Program(forward, head=nn.Linear(64, 4000, bias=False).requires_grad_(False))
        inputs = torch.ones(16384, 64), torch.ones(16384, dtype=torch.long)
    report = sw.explain(model, example_inputs=inputs, kernels="triton")
    assert report.memory["activations"] <= 0.1 * 16384 * 4000 * 4


@pytest.mark.parametrize("kernels", ["aten", "triton"])
def test_bf16_terms_of_a_padded_weights_gradient_are_summed_in_f32(monkeypatch, kernels):
    monkeypatch.setattr(align, "MIN_SIDE", WIDTH)
    eager = Tied(lambda x, y: flat(x.float(), y)).bfloat16()
    model = sw.compile(copy.deepcopy(eager), kernels=kernels)
    assert_close(step(model, batch()), step(eager, batch()), tolerance=TOLERANCE[torch.bfloat16])
    assert_same_gradients(model, eager)
    assert sw.explain(model, example_inputs=batch()).source.count("widened_product") == 4


def test_a_flop_counter_counts_the_widened_products(monkeypatch):
    monkeypatch.setattr(widened, "_has_vendors_call", lambda device: True)
    model = sw.compile(Tied(lambda x, y: flat(x.float(), y)).bfloat16())
    with FlopCounterMode(display=False) as counter:
        step(model, batch())
    assert counter.get_total_flops() == 3 * 2 * 3 * 23 * ENTRIES * WIDTH

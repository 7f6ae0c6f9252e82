"""Forwards that read values, or make shapes from them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from reference import assert_same_gradients, assert_same_outputs, assert_same_state, loss_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.lin, self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def rows(seed, positive):
    """Six rows, of which this many start with a positive number."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(6, 8, generator=generator)
    x[:, 0] = x[:, 0].abs() * torch.where(torch.randperm(6, generator=generator) < positive, 1, -1)
    return x


def late(m, x):
    """A mask with the count of `rows`, which is known only once a parameter has been used."""
    return x[:, 0] + 0 * m.lin(x)[:, 0] > 0


def ahead(m, x):
    return x[:, 0] > 0


def assert_steps_match(model, eager, counts):
    for step, count in enumerate(counts):
        results = []
        for net in (model, eager):
            net.zero_grad()
            torch.manual_seed(step)
            results.append(net(rows(step, count)))
            loss_of(results[-1]).backward()
        assert_same_outputs(*results)
        assert_same_gradients(model, eager)
        assert_same_state(model, eager)


def compiles_for(body, counts, **options):
    eager = Net(body)
    model = sw.compile(copy.deepcopy(eager), **options)
    assert_steps_match(model, eager, counts)
    return model.forward.compiles


def written_rows(m, x, mask):
    hidden = m.lin(x)
    hidden[mask] = m.a(hidden[mask]).tanh()
    return hidden


def added_rows(m, x, mask):
    hidden = m.lin(x)
    hidden[mask] += m.a.bias
    hidden[~mask] *= 2
    return hidden


def routed_rows(m, x, mask):
    (index,) = torch.where(mask)
    return m.lin(x).index_add(0, index, m.a(x[index]))


def checked_count(m, x, mask):
    hidden = m.lin(x)
    torch._check(hidden[mask].numel() == 8 * mask.sum().item())
    return hidden * hidden[mask].shape[0]


MASKED = {
    "rows": lambda m, x, mask: m.a(m.lin(x)[mask]),
    "columns": lambda m, x, mask: m.lin(x).t()[:, mask],
    "elements": lambda m, x, mask: m.lin(x)[mask[:, None] & (x < 9)],
    "masked_select": lambda m, x, mask: m.lin(x).masked_select(mask[:, None]),
    "loss": lambda m, x, mask: F.cross_entropy(m.lin(x)[mask], x.argmax(1)[mask], reduction="sum"),
    "repeat_interleave": lambda m, x, mask: m.a(m.lin(x).repeat_interleave(mask * 2, 0)),
    "masked_scatter": lambda m, x, mask: m.lin(x).masked_scatter(mask[:, None], m.a(x[mask])),
    "checkpoint": lambda m, x, mask: checkpoint(lambda h: m.a(h[mask]).sin(), m.lin(x), use_reentrant=False),
    "written": written_rows,
    "added": added_rows,
    "routed": routed_rows,
    "checked": checked_count,
}


@pytest.mark.parametrize("mask", [ahead, late])
@pytest.mark.parametrize("name", MASKED)
def test_one_program_serves_every_count(name, mask):
    assert compiles_for(lambda m, x: MASKED[name](m, x, mask(m, x)), [3, 4, 2, 1, 0, 6]) == 1

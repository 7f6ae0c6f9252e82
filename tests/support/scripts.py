"""Random training scripts. Each action runs on a sharded model and on its eager twin, and both must agree."""

import contextlib
import random

import torch
from reference import assert_close, assert_same_gradients, assert_same_state, plan_for, random_layouts, whole
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import shardwright as sw

# In float64, so that Adam does not turn rounding noise into steps.
TOLERANCE = 1e-6
OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01),
    lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-4, foreach=True),
    lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-4, fused=True),
    lambda parameters: torch.optim.RMSprop(parameters, eps=1e-4, foreach=False),
    lambda parameters: torch.optim.Adafactor(parameters, eps=(1e-4, 1e-3)),
]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(5), nn.Linear(5, 7), nn.Linear(7, 5)
        self.gain, self.reads_values, self.adapter = nn.Parameter(torch.rand(5)), False, None

    def forward(self, x):
        y = self.down(self.up(self.norm(x)).tanh()) * self.gain
        y = y / (1 + float(y.detach().abs().max())) if self.reads_values else y
        return x + y + (0 if self.adapter is None else self.adapter(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(5, 3)
        self.side, self.scale = nn.Linear(5, 2), 1.0

    def encode(self, x):
        return self.blocks(x) @ self.head.weight.t()

    def forward(self, x):
        hidden = self.blocks(x)
        loss = self.head(hidden).square().mean() * (self.scale if self.training else 2.0)
        return loss, hidden, self.side(x).square().mean()


class Run:
    """One side of the comparison. It takes the mean over its `batches`: a rank's own, or those of all."""

    def __init__(self, model, batches, seed, folder=None):
        self.model, self.batches, self.folder, self.draw = model, batches, folder, random.Random(seed)
        self.is_sharded, self.step, self.rows = folder is not None, 0, 3
        self.optimizer = self.draw.choice(OPTIMIZERS)(model.parameters())

    def inputs(self):
        self.step += 1
        generators = [torch.Generator().manual_seed(100 * self.step + batch) for batch in self.batches]
        return [torch.randn(self.rows, 5, generator=g, dtype=torch.float64) for g in generators]

    def backward(self, loss):
        (sum(map(loss, self.inputs())) / len(self.batches)).backward()

    def parameter(self):
        return self.draw.choice(list(self.model.parameters()))

    def no_sync(self):
        return sw.no_sync(self.model) if self.is_sharded else contextlib.nullcontext()


ACTIONS = []


def action(function):
    ACTIONS.append(function)
    return function


@action
def train(run):
    run.backward(lambda x: run.model(x)[0])


@action
def accumulate(run):
    slot = run.draw.choice([0, 2])
    with run.no_sync():
        run.backward(lambda x: run.model(x)[slot])
    if run.draw.random() < 0.5:
        probe = torch.ones(3, 5, dtype=torch.float64, requires_grad=True)
        torch.autograd.grad(run.model(probe)[0], probe)
    train(run)


@action
def update(run):
    train(run)
    norm = nn.utils.clip_grad_norm_(run.model.parameters(), 0.5)
    run.optimizer.step()
    run.optimizer.zero_grad(set_to_none=run.draw.random() < 0.5)
    return norm


@action
def penalize_weights(run):
    parameter = run.parameter()
    run.backward(lambda x: run.model(x)[0] + parameter.square().sum() + whole(parameter).sin().mean())


@action
def use_a_weight_outside(run):
    run.backward(lambda x: F.linear(run.model(x)[1], run.model.head.weight).logsumexp(1).mean())


@action
def call_another_method(run):
    run.backward(lambda x: run.model.encode(x).square().mean())


@action
def penalize_the_slope(run):
    def loss(x):
        (slope,) = torch.autograd.grad(value := run.model(x.requires_grad_())[0], x, create_graph=True)
        return value + slope.square().sum()

    run.backward(loss)


@action
def hook_an_output(run):
    def loss(x):
        value, hidden, _ = run.model(x.requires_grad_())
        hidden.register_hook(lambda gradient: gradient.flip(0) * 0.5)
        return value

    run.backward(loss)


@action
def hook_a_parameter(run):
    if (parameter := run.parameter()).requires_grad:
        parameter.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))


@action
def recompute(run):
    run.backward(lambda x: checkpoint(run.model, x, use_reentrant=False)[0])


@action
def take_two_losses(run):
    outputs = [run.model(x) for x in run.inputs()]
    for slot in (2, 0):
        (sum(output[slot] for output in outputs) / len(outputs)).backward()


@action
def evaluate(run):
    with torch.no_grad():
        return run.model(torch.ones(2, 5, dtype=torch.float64))[1]


@action
def log(run):
    parameter = run.parameter().detach()
    return torch.stack([parameter.norm(), parameter.abs().max(), parameter.std(), parameter.flatten()[1]])


@action
def write(run):
    parameter, kind = run.parameter(), run.draw.randrange(4)
    torch.manual_seed(run.step)
    if kind == 0:
        parameter.data[1:].mul_(0.5)
    elif kind == 1:
        parameter.data = parameter.data * 0.9 + 0.01
    elif kind == 2:
        nn.init.normal_(parameter, std=0.3)
    else:
        run.model.blocks[0].up.reset_parameters()


@action
def freeze(run):
    layer = run.draw.choice(run.model.blocks).up
    layer.requires_grad_(not layer.weight.requires_grad)


@action
def change_a_setting(run):
    run.model.scale, run.rows = run.draw.choice([0.5, 1.0]), run.draw.choice([2, 3, 4])
    run.model.train(run.draw.random() < 0.7)


@action
def read_values(run):
    block = run.draw.choice(run.model.blocks)
    block.reads_values = not block.reads_values
    train(run)


@action
def add_an_adapter(run):
    if (block := run.draw.choice(run.model.blocks)).adapter is None:
        torch.manual_seed(run.step)
        block.adapter = nn.Linear(5, 5, dtype=torch.float64)
        run.optimizer.add_param_group({"params": list(block.adapter.parameters())})
        train(run)


@action
def resume(run):
    update(run)
    if run.is_sharded:
        sw.save_checkpoint(run.folder / str(run.step), run.model, run.optimizer)
        for parameter in run.model.parameters():
            parameter.data.add_(1)
        sw.load_checkpoint(run.folder / str(run.step), run.model, run.optimizer)


def compare_script(mesh, seed, folder, length=12):
    """Run one script under a random plan for `mesh`, and compare after each action."""
    draw, models = random.Random(seed), []
    for _ in range(2):
        torch.manual_seed(seed)
        models.append(Model().double())
    layouts = draw.choice([None, random_layouts(models[0], seed)])
    batch = draw.choice(["local", "local", "global"])
    own, count = 0, 1
    for axis, size, place in zip(mesh.mesh_dim_names, mesh.shape, mesh.get_coordinate()):
        if axis != "tp" and batch == "local":
            own, count = own * size + place, count * size
    sw.compile(models[0], mesh, plan_for(mesh, layouts), batch=batch, fullgraph=False)
    ours, theirs = Run(models[0], [own], seed, folder / str(seed)), Run(models[1], range(count), seed)
    done = []
    for act in draw.choices(ACTIONS, k=length):
        done.append(act.__name__)
        try:
            assert_close(act(ours), act(theirs), "what it returns", TOLERANCE)
            assert_same_gradients(*models, TOLERANCE)
            assert_same_state(*models, TOLERANCE)
        except Exception as error:
            error.add_note(f"With the seed {seed} and batch={batch!r}, after {', '.join(done)}")
            raise

"""Every rule, on every legal layout, against the same op on one device.

The ops come from real programs, so a new one is covered as soon as any of them uses it.
"""

import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from cases import CASES, Program
from mixtures import Experts
from models import build
from torch import nn

from shardwright.api.check import difference
from shardwright.api.explain import dry_compilation
from shardwright.api.simulation import run_primitive, run_whole
from shardwright.dialects.ops import types_of
from shardwright.dialects.primitive import PRIMITIVES, Primitive, infer_types
from shardwright.dialects.primitives import Backward, Opaque, SumRows, TakeRows, TokenCollective
from shardwright.dialects.primitives.boundary import Boundary
from shardwright.errors import IRError
from shardwright.passes.precision.float8 import Float8Pass
from shardwright.passes.simplify.routing import RecoverRoutingPass
from shardwright.passes.simplify.simplify import SimplifyPass
from shardwright.sharding.mesh import Mesh
from shardwright.sharding.placement import SUM, WHOLE, Part, split
from shardwright.sharding.tensor_type import TensorType

MESHES = [Mesh(("a",), (2,)), Mesh(("a",), (3,)), Mesh(("a", "b"), (2, 2))]
EXAMPLES_PER_OP = 2


def assorted_ops():
    def forward(m, x, index):
        y = x * m.gain
        return [
            *(y.softmax(1), y.log_softmax(2), y.amax(1), y.amin((0, 2)), y.cumsum(1), y.sort(2).values),
            *(y.gather(1, index), y.scatter_add(1, index, y), y.flip(0), y.roll(1, 2), y.topk(2, 1).values),
            *(y.index_select(1, index[0, :, 0]), y[:, index[0]], y[:, 1:3], y[..., ::2], y.argmin(1)),
            *(F.pad(y, (1, 2), "reflect"), F.max_pool1d(y, 2), F.avg_pool1d(y, 2), y.tril(), y.prod(2)),
            *(F.group_norm(y, 2, m.channels, m.channels), F.leaky_relu(y), F.mse_loss(y, x), F.glu(y, 2)),
            *(F.conv1d(y, m.kernel), F.conv_transpose1d(y, m.kernel), F.conv1d(y, m.kernel[:, :2], groups=3)),
            F.interpolate(y, scale_factor=2),
        ]

    shapes = {"gain": (4,), "channels": (6,), "kernel": (6, 6, 2)}
    module = Program(forward, **{name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()})
    return module, (torch.randn(5, 6, 4), torch.randint(6, (5, 6, 4)))


def experts():
    def forward(m, x, ends):
        return torch.ops.aten._grouped_mm(x, m.weights, ends)

    ends = torch.tensor([3, 3, 8], dtype=torch.int32)
    return Program(forward, weights=nn.Parameter(torch.randn(3, 8, 12))), (torch.randn(8, 8), ends)


def routed():
    return Experts(experts=3), (torch.randn(5, 16),)


def row_moves():
    rows, places = torch.randn(7, 6), torch.randint(7, (5, 2))
    for primitive, at, expected in (
        (TakeRows(), places[:, 0], rows[places[:, 0]]),
        (SumRows(), places - 1, F.pad(rows, (0, 0, 1, 0))[places].sum(1)),
    ):
        types = TensorType("f32", (7, 6)), TensorType("i64", tuple(at.shape))
        yield primitive, types, [rows, at], [expected]


def executed_ops(module, inputs, passes=()):
    """Each op of the program, with operands that it really gets."""
    compilation = dry_compilation(module, None, (), inputs, {}, all_gradients=True)
    for rewrite in passes:
        rewrite.run(compilation.func)
    block = compilation.func.block
    examples = [torch.tensor(5) if x is None else x.detach() for x in compilation.examples]
    values = dict(zip(block.args, examples))
    for op in block.ops:
        operands = [values[value] for value in op.operands]
        if isinstance(op.primitive, Backward):
            values.update(zip(op.results, map(torch.randn_like, operands)))
        elif not isinstance(op.primitive, Boundary):
            results = run_whole(op.primitive, types_of(op.operands), operands)
            values.update(zip(op.results, results))
            yield op.primitive, types_of(op.operands), operands, results


@pytest.fixture(scope="module")
def corpus():
    torch.manual_seed(0)
    programs = [assorted_ops(), *(case() for case in CASES.values()), build("t5"), build("llama")]
    programs.append((nn.Linear(32, 48), (torch.randn(6, 32),), [Float8Pass()]))
    found = {(item[0], item[1]): item for program in programs for item in executed_ops(*program)}
    counts, chosen = Counter(), []
    for item in random.Random(0).sample(list(found.values()), len(found)):
        counts[key := (getattr(item[0], "target", item[0].name), len(item[1]))] += 1
        if counts[key] <= EXAMPLES_PER_OP or "convolution" in key[0]:
            chosen.append(item)
    is_routed = [
        item for item in executed_ops(*routed(), [SimplifyPass(), RecoverRoutingPass()]) if item[0].is_routed
    ]
    return [*chosen, *executed_ops(*experts()), *is_routed, *row_moves()]


def splits_of(tensor, ways):
    for dim, size in enumerate(tensor.shape):
        yield split(dim)
        for factor in (2, 3):
            if isinstance(size, int) and size % factor == 0 and size > factor:
                yield split(dim, [Part(1, size // factor, factor)], ways)
                yield split(dim, [Part(factor, size // factor, 1)], ways)


def layouts_along(primitive, types, mesh, axis):
    """Each way that the rule allows to add `axis`: the op, its operands' types and its results'."""
    count, ways = len(types), mesh.size(axis)
    ports = (*types, *infer_types(primitive, tuple(types), mesh))
    local = [tensor.local(mesh).whole for tensor in ports]
    rule = primitive.partitioned(types, mesh).rule(local[:count], local[count:])
    cuts = [(port, cut) for port, tensor in enumerate(local) for cut in splits_of(tensor, ways)]
    options = [option for port, cut in cuts for option in rule.spread(port, cut, ways)]
    for group in rule.linear:
        options.append(tuple(SUM if port in group or port >= count else WHOLE for port in range(len(ports))))
    for option in dict.fromkeys(options):
        placed = tuple(tensor.placed(axis, placement) for tensor, placement in zip(ports, option))
        yield primitive.declaring(placed[-1]), placed[:count], placed[count:]


def legal_layouts(primitive, types, mesh, choose):
    first = list(layouts_along(primitive, types, mesh, "a"))
    for changed, operands, results in first:
        assert infer_types(changed, operands, mesh) == results, "spreading and inference disagree"
    if len(mesh.axes) == 1:
        return first
    both = [item for changed, operands, _ in first for item in layouts_along(changed, operands, mesh, "b")]
    return [item for item in choose.sample(both, min(4, len(both))) if combines(*item[:2], mesh)]


def combines(primitive, operands, mesh):
    try:
        return bool(infer_types(primitive, operands, mesh))
    except IRError:
        return False


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_shards_give_the_whole_result(corpus, mesh):
    choose, count = random.Random(1), 0
    for primitive, types, operands, expected in corpus:
        for changed, placed, _ in legal_layouts(primitive, types, mesh, choose):
            count += 1
            for results in run_primitive(changed, placed, operands, mesh):
                found = [text for text in map(difference, results, expected) if text]
                assert not found, f"{changed} on {', '.join(map(str, placed))}: {found}"
    assert count > 400


def test_the_corpus_has_every_op_with_a_rule(corpus):
    with_rules = {cls for cls in PRIMITIVES.values() if cls.rule is not Primitive.rule}
    # That one has only a rank's own tensors, so there is no whole result to compare with.
    assert with_rules - {TokenCollective} <= {type(primitive) for primitive, *_ in corpus}


def test_common_ops_do_not_fall_back(corpus):
    opaque = [primitive for primitive, *_ in corpus if isinstance(primitive, Opaque)]
    assert {primitive.target for primitive in opaque if not primitive.factors} == set()

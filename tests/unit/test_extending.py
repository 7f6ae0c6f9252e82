"""A new op needs no edit to a pass, and a new axis role needs only its entry and its pass.

Each is declared in a process of its own, so that no other test sees it.
"""

import json
import multiprocessing
from dataclasses import dataclass
from unittest import mock

import torch
from cases import Program, mlp
from planning import SLOW
from ranks import on_ranks
from reference import assert_same_step, compiled_beside_eager

import shardwright as sw
from shardwright.codegen.aten_calls import CALLS
from shardwright.codegen.pointwise_calls import _POINTWISE
from shardwright.dialects.indexing import Read, replaced
from shardwright.dialects.ops import type_of
from shardwright.dialects.primitive import Primitive, primitive, shapes
from shardwright.dialects.primitives import Pointwise
from shardwright.dialects.sw import parse_module
from shardwright.frontend.aten.context import imports
from shardwright.passes import progress
from shardwright.passes.plan.choice import RolePass
from shardwright.passes.plan.data_parallel import GlobalBatchPolicy
from shardwright.passes.propagate.assign import assign
from shardwright.sharding.placement import split
from shardwright.sharding.roles import ROLES, Role
from shardwright.sharding.rules import FactorRule, aligned
from shardwright.tools import opt


def in_a_process(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0


def declare_flip():
    @primitive
    class Flip(Primitive):
        """Reverses `dim`."""

        names = ("flip",)
        is_fusible = True
        dim: int

        def signature(self, operands):
            return operands

        def rule(self, operands, results):
            labels = aligned(shapes([*operands, *results]), whole=[self.dim])
            return FactorRule(shapes(operands), shapes(results), labels, linear=((0,),))

        def reads(self, shapes, result, at):
            return (Read(0, replaced(at, self.dim, at[self.dim].moved(shapes[0][self.dim] - 1, -1))),)

    imports(torch.ops.aten.flip)(lambda b, x, dims: b.one(Flip(*dims), x))
    CALLS[Flip] = lambda w, op, p: f"{w.name(op.operands[0])}.flip({p.dim})"


def use_flip():
    declare_flip()
    model = Program(lambda self, x: self.net[2](self.net[0](x).tanh().flip(0) * 2), net=mlp())
    plan, x = [sw.FSDP("dp"), sw.TensorParallel("tp")], torch.randn(6, 8)
    for kernels in ("aten", "triton"):
        sw.check(model, {"dp": 2, "tp": 2}, plan, example_inputs=x, kernels=kernels)
    report = sw.explain(model, {"dp": 2, "tp": 2}, plan, example_inputs=x, kernels="triton")
    module = parse_module(report.ir())
    module.verify()
    flips = [op for op in module.walk() if op.name == "sw.flip"]
    assert len(flips) >= 2 and all(op.parent_op().name == "sw.kernel" for op in flips)
    assert not report.fallbacks and all("tp" in dict(type_of(op.results[0]).layout) for op in flips)


def test_a_new_op_is_sharded_fused_and_verified():
    in_a_process(use_flip)


def declare_token_role():
    """Ranks pass one batch and split its second dimension, and parameters rest split."""
    role = ROLES["tokens"] = Role("tokens", "split by tokens", rests_split=True)

    class TokenPolicy(GlobalBatchPolicy):
        def seeds(self):
            inputs = [value for value, argument in self.func.arguments if argument.role == "input"]
            return ((value, split(1)) for value in inputs)

    @dataclass(frozen=True)
    class TokenPass(RolePass):
        name = "sw-tokens"
        chosen_for = (role,)

        def lay_out(self, func, info):
            assign(TokenPolicy(func, info, self.axis))


def train_by_tokens(mesh, path):
    model, eager = compiled_beside_eager(mlp(), mesh, path, batch="local")
    assert_same_step(model, eager, torch.randn(1, 6, 8))
    assert all(parameter.placements[0].is_shard(0) for parameter in model.parameters())


def use_token_role(folder):
    declare_token_role()
    x, path = torch.randn(1, 64, 8), folder / "plan.json"
    sw.explain(mlp(), {"x": 2}, example_inputs=x).save_plan(path)
    path.write_text(path.read_text().replace('"none"', '"tokens"'))
    report = sw.explain(mlp(), {"x": 2}, path, example_inputs=x)
    assert "split by tokens" in str(report) and 'purpose = "parameter"' in report.ir()
    assert "64@x" in report.ir("propagate") and str(report.layouts["0.weight"]) == "f32[16@x, 8]"
    report.save_plan(folder / "again.json")
    assert json.loads((folder / "again.json").read_text()) == json.loads(path.read_text())

    (folder / "step.mlir").write_text(report.ir("import"))
    passes = "sw-place-arguments,sw-tokens{axis=x},sw-lower{fuse=false}"
    assert opt.main([str(folder / "step.mlir"), "-p", passes, "-o", str(folder / "out.mlir")]) == 0
    assert (folder / "out.mlir").read_text().strip() == report.ir().strip()

    with mock.patch.object(progress, "note") as note:
        sw.explain(mlp(), {"x": 2}, sw.Auto(), example_inputs=x, hardware=SLOW)
    note.assert_any_call("simulating tokens on 'x'")
    on_ranks({"x": 2}, train_by_tokens, path)


def test_a_new_role_works_in_plan_files_reports_the_driver_and_the_planner(tmp_path):
    in_a_process(use_token_role, tmp_path)


def test_generated_code_overwrites_exactly_where_the_traits_say():
    in_place = {name for name in Pointwise.names if Pointwise(name).overwritable_ports()}
    assert in_place == {name for name, forms in _POINTWISE.items() if len(forms) > 1}

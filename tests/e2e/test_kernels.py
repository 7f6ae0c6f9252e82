"""Whole programs with `kernels="triton"`, which on a CPU run in Triton's interpreter."""

import models
import odd_sizes
import pytest
from cases import CASES
from ranks import on_ranks
from reference import assert_same_step, case_with_reference, compiled_beside_eager, plan_for

import shardwright as sw


def check_case(mesh, name):
    module, reference, args, tolerance = case_with_reference(name)
    sw.compile(module, mesh, plan_for(mesh) if mesh else (), batch="global", kernels="triton")
    assert_same_step(module, reference, *args, tolerance=tolerance)


def check_cases(mesh):
    for name in CASES:
        try:
            check_case(mesh, name)
        except Exception as error:
            error.add_note(f"in {name}")
            raise


def check_models(mesh, names):
    for name in names:
        model, batch = models.build(name)
        compiled, eager = compiled_beside_eager(model, mesh, kernels="triton")
        assert_same_step(compiled, eager, loss=lambda output: output.loss, **batch)


@pytest.mark.parametrize("name", CASES)
def test_case_on_one_device(name):
    check_case(None, name)


@pytest.mark.parametrize(
    "axes", [pytest.param({"dp": 4}, marks=pytest.mark.slow), {"dp": 2, "tp": 2}], ids=str
)
def test_cases_on_a_mesh(axes):
    on_ranks(axes, check_cases)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "resnet"])
def test_model_on_one_device(name):
    check_models(None, [name])


@pytest.mark.parametrize(
    "axes", [{"dp": 2}, {"tp": 2}, pytest.param({"dp": 2, "tp": 2}, marks=pytest.mark.slow)], ids=str
)
def test_models_on_a_mesh(axes):
    on_ranks(axes, check_models, ["llama", "gpt2"])


def test_odd_matmuls_are_padded():
    odd_sizes.check(None)
    on_ranks({"tp": 2}, odd_sizes.check)

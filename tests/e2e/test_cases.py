"""The programs that are easy to shard wrongly, on every kind of mesh."""

import math

import pytest
from cases import CASES
from ranks import on_ranks
from reference import assert_same_step, case_with_reference, plan_for, random_layouts
from torch.distributed.tensor import Shard

import shardwright as sw

MESHES = [{"dp": 2}, {"dp": 4}, {"tp": 2}, {"tp": 4}, {"dp": 2, "tp": 2}]


def check_case(mesh, name, pin_seed=None, **options):
    module, reference, args, tolerance = case_with_reference(name)
    layouts = None if pin_seed is None else random_layouts(module, f"{name} {pin_seed}")
    sw.compile(module, mesh, plan_for(mesh, layouts) if mesh else (), batch="global", **options)
    for _ in range(2):
        assert_same_step(module, reference, *args, tolerance=tolerance)
    for key, placement in (layouts or {}).items():
        parameter = module.get_parameter(key)
        assert parameter.placements[-1] == placement
        if isinstance(placement, Shard):
            assert parameter.to_local().shape[placement.dim] <= -(
                -parameter.shape[placement.dim] // mesh["tp"].size()
            )


def check_all(mesh, pin_seeds):
    for name in CASES:
        for pin_seed in pin_seeds:
            try:
                check_case(mesh, name, pin_seed)
            except Exception as error:
                error.add_note(f"in {name}, pinned with seed {pin_seed}")
                raise


@pytest.mark.parametrize("name", CASES)
def test_on_one_device(name):
    check_case(None, name)


@pytest.mark.parametrize(
    "axes",
    [
        pytest.param(axes, marks=pytest.mark.slow) if math.prod(axes.values()) == 4 else axes
        for axes in MESHES
    ],
    ids=str,
)
def test_on_a_mesh(axes):
    on_ranks(axes, check_all, [0] if "tp" in axes else [None])


@pytest.mark.slow
@pytest.mark.parametrize("axes", [axes for axes in MESHES if "tp" in axes], ids=str)
def test_inferred_and_with_other_pins(axes):
    on_ranks(axes, check_all, [None, 1, 2])

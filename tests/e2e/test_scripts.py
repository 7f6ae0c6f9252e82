"""Whole scripts of random actions around a compiled module, under random plans, beside eager."""

import pytest
from ranks import on_ranks
from scripts import compare_script

MESHES = [{"dp": 2}, {"tp": 2}, {"ddp": 2}, {"dp": 3}, {"dp": 2, "tp": 2}, {"ddp": 2, "dp": 2}]
SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 60))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_script_equals_eager(seed, tmp_path):
    on_ranks(MESHES[seed % len(MESHES)], compare_script, seed, tmp_path, timeout=60)

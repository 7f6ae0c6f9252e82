"""What the tests of the planner share."""

import re
from dataclasses import replace

import pytest

import shardwright as sw
from shardwright.sharding.costs import Link, Network
from shardwright.sharding.hardware import PROFILES

# On an H100 a tiny model is fastest unsplit. On this machine splitting it pays, as for a large one.
SLOW = replace(
    PROFILES["h100"],
    name="slow",
    flops_16=1e8,
    flops_32=1e8,
    flops_64=1e8,
    bandwidth=1e9,
    op_seconds=0,
    network=Network(Link(1e-7, 2e8), Link(1e-7, 2e8)),
)


def smallest_peak(module, axes, inputs, data=(), **options):
    """As the error says when nothing fits."""
    with pytest.raises(sw.ShardwrightError, match="no plan fits") as error:
        sw.explain(module, axes, sw.Auto(memory=0, data=data), example_inputs=inputs, **options)
    return int(re.search(r"\((\d+) bytes\)", str(error.value))[1])

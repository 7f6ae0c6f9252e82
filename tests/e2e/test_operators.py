"""A slice of the operator sweep, the same on each release of torch. `make test-ops` runs all of it."""

import zlib

import pytest
from operator_sweep import OPERATORS, run


@pytest.mark.slow
def test_a_slice_of_torchs_operators():
    verdicts = run(sorted(OPERATORS, key=lambda name: zlib.crc32(name.encode()))[:50], count=2)
    assert {name: detail for name, (outcome, detail) in verdicts.items() if outcome == "wrong"} == {}
    # One operator has no sample with a verdict. In torch 2.11, quantile reads a tensor's value.
    assert len(verdicts) >= 49
    refused = {name for name, (outcome, _) in verdicts.items() if outcome != "right"}
    assert refused <= {"to_sparse", "quantile"}

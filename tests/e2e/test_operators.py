"""A slice of the operator sweep, the same on each release of torch. `make test-ops` runs all of it."""

import zlib

from operator_sweep import OPERATORS, run


def test_a_slice_of_torchs_operators():
    verdicts = run(sorted(OPERATORS, key=lambda name: zlib.crc32(name.encode()))[:50], count=2)
    assert {name: detail for name, (outcome, detail) in verdicts.items() if outcome == "wrong"} == {}
    assert sum(outcome == "right" for outcome, _ in verdicts.values()) >= 0.95 * 50

"""A seeded slice of the operator sweep. `make test-ops` runs all of it."""

import random

from operator_sweep import OPERATORS, run


def test_a_slice_of_torchs_operators():
    verdicts = run(random.Random(0).sample(sorted(OPERATORS), 50), count=2)
    assert {name: detail for name, (outcome, detail) in verdicts.items() if outcome == "wrong"} == {}
    assert sum(outcome == "right" for outcome, _ in verdicts.values()) >= 0.95 * 50

"""Makes every program take a schedule that only a slow link would call for."""

from shardwright.api.driver import options
from shardwright.passes.stages import Schedule

HALVED = Schedule(halved_bytes=1)
# Buckets of 16 KiB, since the models of the tests are tiny.
BUSY = Schedule(2**-10, keep_bytes=20_000, late_bytes=30_000, prefetch=3, reductions=2, halved_bytes=1)


def use_schedule(monkeypatch, schedule):
    monkeypatch.setattr(options, "Schedule", lambda: schedule)

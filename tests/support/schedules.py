"""Makes every program take a schedule that only a slow link or a long sequence would call for."""

import functools

from shardwright.api import plans
from shardwright.api.driver import options
from shardwright.passes import stages
from shardwright.passes.plan import context_parallel
from shardwright.passes.stages import Schedule
from shardwright.runtime.ops import masks

HALVED = Schedule(halved_bytes=1)
# Buckets of 16 KiB, since the models of the tests are tiny.
BUSY = Schedule(2**-10, keep_bytes=20_000, late_bytes=30_000, prefetch=3, reductions=2, halved_bytes=1)


def use_schedule(monkeypatch, schedule):
    monkeypatch.setattr(options, "Schedule", lambda: schedule)


def use_form(monkeypatch, form):
    """Split attention by "heads", or with keys "gathered" or in a "ring", in small stripes and tiles."""
    planner = functools.partial(context_parallel.ContextParallelPass, by_heads=form == "heads")
    monkeypatch.setattr(plans, "ContextParallelPass", planner)
    monkeypatch.setattr(
        stages, "GatherKeysPass", functools.partial(stages.GatherKeysPass, 3 if form == "ring" else 1)
    )
    monkeypatch.setattr(context_parallel, "LEAST_STRIPE", 3)
    monkeypatch.setattr(masks, "CPU_BLOCK", 4)

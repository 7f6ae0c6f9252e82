"""Turns a call's settings into the pipeline that compiles it."""

import math
import sys
from dataclasses import replace

import torch

from ...passes.budget import recomputing
from ...passes.pipeline import Pipeline
from ...passes.plan.auto.search import Goal
from ...passes.stages import Schedule, StageOptions
from ...runtime.tensors.dtensors import type_with
from ...sharding.hardware import CPU_CORE, PROFILES, Hardware
from ...versions import triton_problem
from ..plans import FSDP, Auto, DataParallel, OneAxis, PlannedAxis, Solved
from ..settings import Settings

# A CPU's memory limits a plan only if the caller says so.
_HOST_MEMORY = 1e15


def _keep_bytes(settings: Settings) -> int | None:
    for entry in settings.plan:
        if isinstance(entry, FSDP) and entry.keep_gathered is not None:
            return sys.maxsize if entry.keep_gathered else 0
    return next((entry.keep_bytes for entry in settings.plan if isinstance(entry, Solved)), None)


def _bucket_bytes(settings: Settings) -> int | None:
    asked = [entry.bucket_bytes for entry in settings.plan if isinstance(entry, DataParallel | FSDP | Solved)]
    sizes = [size for size in asked if size is not None]
    return int(min(*sizes, sys.maxsize)) if sizes else None


def _memory(settings: Settings) -> float | None:
    """The tightest of the call's budget and FSDP's. Beside the call's, a budget of 0 is none."""
    limits = [entry.memory for entry in settings.plan if isinstance(entry, FSDP) and entry.memory is not None]
    return min([settings.memory, *filter(None, limits)] if settings.memory else limits, default=None)


def hardware_at_hand() -> Hardware:
    if not torch.cuda.is_initialized():
        return PROFILES["h100"]
    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    # The driver, NCCL and the allocator's gaps take the rest.
    return replace(
        PROFILES["a100" if "A100" in device.name else "h100"], memory_bytes=0.93 * device.total_memory
    )


def _hardware(settings: Settings, device: torch.device) -> Hardware:
    """What a pipeline is balanced for."""
    planned = (x.step.hardware for x in settings.plan if isinstance(x, PlannedAxis) and x.role.splits_layers)
    if (hardware := (settings.machine and settings.machine.hardware) or next(planned, None)) is not None:
        return hardware
    return hardware_at_hand() if device.type == "cuda" else replace(CPU_CORE, memory_bytes=_HOST_MEMORY)


def _goal(auto: Auto, settings: Settings) -> Goal:
    hardware = auto.hardware or hardware_at_hand()
    limits = [limit for limit in (auto.memory, _memory(settings)) if limit is not None]
    # Within the other limits, recomputation may yet make it fit.
    must_fit = not limits or (auto.memory is not None and auto.memory < (settings.memory or math.inf))
    memory = min(limits, default=hardware.memory_bytes)
    return Goal(auto.axes, auto.data, settings.batch == "local", memory, hardware, must_fit)


def pipeline_for(settings: Settings, device: torch.device) -> Pipeline:
    """The pipeline for a step that computes on `device`."""
    wants_kernels = settings.kernels == "triton" or (settings.kernels == "auto" and device.type == "cuda")
    reduce = settings.fsdp_dtype("reduce_dtype")
    steps = (entry.as_pass(settings.batch) for entry in settings.plan if isinstance(entry, OneAxis))
    options = StageOptions(
        plan=tuple(step.within(_hardware(settings, device), _memory(settings)) for step in steps),
        float8=("*",) if settings.float8 is True else tuple(settings.float8 or ()),
        reduce=type_with(torch.empty(0, dtype=reduce)).dtype if reduce else "",
        keep_bytes=_keep_bytes(settings),
        bucket_bytes=_bucket_bytes(settings),
        fuse=wants_kernels and triton_problem() is None,
        schedule=settings.schedule or Schedule(),
        gathers_experts=settings.gathers_experts,
    )
    options = recomputing(options, next((x.recompute for x in settings.plan if isinstance(x, Solved)), ()))
    goal = _goal(settings.auto, settings) if settings.auto else None
    machine = settings.machine if settings.schedule is None else None
    return Pipeline(options, goal, _memory(settings), settings.memory is not None, machine)

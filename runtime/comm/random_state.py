"""Gives ranks that share a batch the same random numbers in eager code."""

import pickle
import random
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .communicator import Communicator

# Room for the pickled states of torch's generators, Python's and NumPy's.
_MESSAGE_BYTES = 1 << 14


def _generators(device: torch.device) -> dict[str, tuple[Any, Any]]:
    """The functions that get and set the state of each global generator, by its name."""
    found = {"python": (random.getstate, random.setstate), "cpu": (torch.get_rng_state, torch.set_rng_state)}
    if device.type != "cpu":
        accelerator = torch.get_device_module(device)
        found[device.type] = accelerator.get_rng_state, accelerator.set_rng_state
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = numpy.random.get_state, numpy.random.set_state
    return found


def random_states(device: torch.device) -> dict[str, Any]:
    return {name: get() for name, (get, _) in _generators(device).items()}


def restore_random_states(device: torch.device, states: Mapping[str, Any]) -> None:
    for name, (_, restore) in _generators(device).items():
        if name in states:
            restore(states[name])


def share_random_state(rt: Communicator, axes: Sequence[str]) -> None:
    """Set the global generators to those of the first rank along `axes`."""
    if not (axes := [axis for axis in axes if rt.mesh.size(axis) > 1]):
        return
    generators = [torch.default_generator]
    if rt.device.type == "cuda":
        generators.append(torch.cuda.default_generators[rt.device.index])
    numpy = sys.modules.get("numpy")
    ours = (
        [bytes(g.get_state().tolist()) for g in generators],
        random.getstate(),
        numpy and numpy.random.get_state(),
    )
    message = _as_tensor(pickle.dumps(ours).ljust(_MESSAGE_BYTES)).to(rt.device)
    states, pythons, numpys = pickle.loads(bytes(rt.from_first(message, axes, "the random state").tolist()))
    for generator, state in zip(generators, states):
        generator.set_state(_as_tensor(state))
    random.setstate(pythons)
    if numpy and numpys:
        numpy.random.set_state(numpys)


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)

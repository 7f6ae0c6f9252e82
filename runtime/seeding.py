"""A step's seed, and how torch's own random kernels draw the same numbers on every rank that has it."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..errors import UnsupportedError

SEEDS = 1 << 62
# `check` runs its ranks on threads, which share the generator.
_GENERATOR_LOCK = threading.RLock()


def mixed(number: int) -> int:
    """A seed from a hash of `number`, so that numbers that are near each other give seeds that are not."""
    return int.from_bytes(hashlib.blake2b(repr(number).encode(), digest_size=8).digest()) % SEEDS


def kept_with(seed: Tensor) -> dict[object, Any]:
    """What the host knows of a step's random numbers. It lives as long as the seed, and so until backward."""
    return vars(seed).setdefault("kept", {})


def draw_seed(device: torch.device, salt: int) -> Tensor:
    """A new seed from the device's generator. The host keeps its value, if it need not wait for a GPU."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        seed = torch.randint(SEEDS, (), device=device)
        return seed ^ salt if salt else seed
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    value = mixed(generator.initial_seed() << 64 | offset) ^ salt
    seed = torch.full((), value, device=device)
    kept_with(seed)["value"] = value
    return seed


@contextmanager
def seeded_generator(seed: Tensor, stream: int, what: str) -> Iterator[None]:
    """Start the default generator of `seed`'s device from it, and afterwards put its state back."""
    if seed.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            f"a CUDA graph cannot capture {what}, whose seed the host must read.\n"
            "  Take it out of the model, or run the step without a graph."
        )
    generator = torch.cuda.default_generators[seed.get_device()] if seed.is_cuda else torch.default_generator
    if "value" not in (kept := kept_with(seed)):
        kept["value"] = int(seed)
    with _GENERATOR_LOCK:
        state = generator.get_state()
        generator.manual_seed((kept["value"] ^ stream) % (1 << 63))
        try:
            yield
        finally:
            generator.set_state(state)

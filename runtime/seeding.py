"""Makes torch's own random kernels draw the same numbers on every rank that has the same seed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..errors import UnsupportedError


@contextmanager
def seeded_generator(seed: Tensor, stream: int, what: str) -> Iterator[None]:
    """The default generator of `seed`'s device starts from it, and afterwards goes on where it was."""
    if seed.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            f"a CUDA graph cannot capture {what}, whose seed the host must read.\n"
            "  Take it out of the model, or run the step without a graph."
        )
    generator = torch.cuda.default_generators[seed.get_device()] if seed.is_cuda else torch.default_generator
    state = generator.get_state()
    generator.manual_seed((int(seed) ^ stream) % (1 << 63))
    try:
        yield
    finally:
        generator.set_state(state)

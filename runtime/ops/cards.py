"""Which NVIDIA card a device is, for the ops that call the vendor's kernels."""

from functools import cache

import torch


@cache
def nvidia_capability(device: torch.device) -> tuple[int, int]:
    """The card's compute capability, and (0, 0) for any other device."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)

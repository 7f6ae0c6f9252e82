"""A program's launches before they happen, so that its kernels can all compile when the first one must."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .launch import KernelLauncher, LaunchArguments


class ExpectedLaunches:
    """Each distinct launch: its kernel, and a function from the rank's coordinate and sizes to its arguments.

    A tensor is given by its dtype and shape, and taken to be dense and aligned. Triton only asks whether a
    stride is 1 or a multiple of 16, so that mostly holds for other layouts too.
    """

    def __init__(self, *launches: tuple[KernelLauncher, Callable[..., Any]]) -> None:
        self._launches, self._symbols = launches, ()
        for launcher, _ in launches:
            launcher.expected = self._calls

    def expect(self, coordinate: Sequence[int], sizes: Sequence[int]) -> None:
        self._symbols = (*coordinate, *sizes)

    def _calls(self) -> Iterator[tuple[KernelLauncher, LaunchArguments]]:
        for launcher, arguments in self._launches:
            forms, *numbers = arguments(*self._symbols)
            tensors = [torch.empty(shape, dtype=dtype, device="meta") for dtype, shape in forms]
            yield launcher, launcher.call(tensors, *numbers)

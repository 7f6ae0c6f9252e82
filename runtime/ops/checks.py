"""The checks of a generated function, which raise when it ends."""

import traceback

import torch
from torch import Tensor

from ...errors import ShardwrightError


class FailedCheck(ShardwrightError, RuntimeError):
    """A check on a tensor's value that has failed. The driver raises the program's own error if it can."""

    def __init__(self, label: str, place: str) -> None:
        super().__init__(f"a check on a tensor's value has failed.\n  At {place}")
        self.label, self.place = label, place

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return FailedCheck, (self.label, self.place)


class Checks:
    """The flags that a phase has made so far. The host waits for a GPU once, however many there are."""

    def __init__(self) -> None:
        self._flags: list[Tensor] = []
        self._names: list[tuple[str, str]] = []

    def add(self, flag: Tensor, label: str, place: str) -> None:
        # A later op may write over the flag's memory.
        self._flags.append(flag.clone())
        self._names.append((label, place))

    def first_failure(self) -> FailedCheck | None:
        passed = torch.stack(self._flags).tolist() if self._flags else []
        return None if all(passed) else FailedCheck(*self._names[passed.index(False)])

    def require(self) -> None:
        if self._flags[0].is_cuda and torch.cuda.is_current_stream_capturing():
            # A CUDA graph cannot wait for the host.
            torch.ops.aten._assert_async.default(torch.stack(self._flags).all())
        elif failure := self.first_failure():
            raise failure


def failed_check(error: Exception) -> FailedCheck | None:
    """The check behind an error. An op that the check was there to protect may have raised first."""
    if isinstance(error, FailedCheck):
        return error
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in frame.f_locals.values() if "Checks" in frame.f_code.co_names else ():
            if type(value) is Checks:
                return value.first_failure()
    return None

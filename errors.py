"""Every error that Shardwright raises on purpose."""


class ShardwrightError(Exception):
    """The base class. Messages give the cause on the first line and the remedy below it."""


class ShardingError(ShardwrightError):
    """A mesh, plan or layout that cannot be applied."""


class MemoryLimitError(ShardingError):
    """A step that does not fit. It needs a `peak` of at least so many bytes."""

    def __init__(self, message: str, peak: int = 0) -> None:
        super().__init__(message)
        self.peak = peak


class CaptureError(ShardwrightError):
    """A Python program that cannot be turned into a graph."""


class UnsupportedError(ShardwrightError):
    """A use of a compiled program that cannot be given the right answer."""


class IRError(ShardwrightError):
    """IR that is malformed, or an op whose operands do not fit it."""


class OutOfRangeError(ShardwrightError, IndexError):
    """An index or a label that eager would refuse too."""


class BackwardError(UnsupportedError, RuntimeError):
    """A backward pass that cannot run. Autograd raises RuntimeError in the same cases."""


class MismatchError(ShardwrightError):
    """What `check` raises when a plan does not give eager's answer."""


class RankError(ShardwrightError):
    """Another rank has failed, or the ranks disagree."""


class UnlikeCallsError(RankError):
    """Ranks that share a batch have made different calls."""


class CommunicationError(ShardwrightError, RuntimeError):
    """A collective that could not finish. Torch raises RuntimeError in the same cases."""

    @staticmethod
    def of(what: str, cause: BaseException, news: str = "") -> "CommunicationError":
        reason = str(cause).partition("\n")[0].partition(". This is typically")[0]
        return CommunicationError(
            f"{what} failed.\n  The backend says: {reason}{news}\n  Another rank has died, stalled or "
            "taken another path. Read its log, and start the job again from a checkpoint."
        )

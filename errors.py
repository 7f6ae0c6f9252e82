"""Every error that Shardwright raises on purpose."""


class ShardwrightError(Exception):
    """The base class. Messages give the cause on the first line and the remedy below it."""


class ShardingError(ShardwrightError):
    """A mesh, plan or layout that cannot be applied."""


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

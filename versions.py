"""The releases of torch and Triton that Shardwright works with."""

import importlib.util
import re
import warnings

from .errors import UnsupportedError

OLDEST_TORCH, NEWEST_TORCH, OLDEST_TRITON = (2, 11), (2, 14), (3, 6)
_RANGE = "Shardwright supports torch {}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TORCH)


def release(version: str) -> tuple[int, ...]:
    """The major and minor numbers: (2, 11) for "2.11.0a0+git1234"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def check_torch(version: str) -> None:
    remedy = "pip install 'torch>={}.{},<{}.{}'".format(*OLDEST_TORCH, NEWEST_TORCH[0], NEWEST_TORCH[1] + 1)
    if release(version) < OLDEST_TORCH:
        raise UnsupportedError(f"torch {version} is too old: {_RANGE}.\n  Run {remedy}.")
    if release(version) > NEWEST_TORCH:
        warnings.warn(
            f"torch {version} is untested: {_RANGE}, and relies on some of its private APIs.\n"
            f"  Compare a step with eager before you train, or run {remedy}.",
            stacklevel=2,
        )


def triton_problem() -> str | None:
    """Why Triton's kernels cannot be used, if they cannot."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    import triton

    is_old = release(triton.__version__) < OLDEST_TRITON
    return "Triton {} is older than {}.{}".format(triton.__version__, *OLDEST_TRITON) if is_old else None

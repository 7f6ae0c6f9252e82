"""A progress bar for loading, saving and compiling kernels."""

from typing import Any

from tqdm.auto import tqdm

# Anything quicker shows no bar.
DELAY_SECONDS = 3.0


def progress(what: str, total: int, is_shown: bool, unit: str = "B") -> Any:
    """A context with `update(count)`."""
    options: dict[str, Any] = {} if is_shown else {"disable": True}
    return tqdm(desc=what, total=total, unit=unit, unit_scale=unit == "B", delay=DELAY_SECONDS, **options)

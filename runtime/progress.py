"""A progress bar for loading and saving."""

from typing import Any

from tqdm.auto import tqdm

# Anything quicker shows no bar.
DELAY_SECONDS = 3.0


def progress(what: str, total_bytes: int, is_shown: bool) -> Any:
    """A context with `update(bytes)`."""
    options: dict[str, Any] = {} if is_shown else {"disable": True}
    return tqdm(desc=what, total=total_bytes, unit="B", unit_scale=True, delay=DELAY_SECONDS, **options)

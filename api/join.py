"""`join`: ranks with different numbers of batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import ShardingError
from ..runtime.comm.intents import Activity
from ..runtime.step.joining import Updater
from .entry import owner_of


@contextmanager
def join(module: Callable[..., Any]) -> Iterator[None]:
    """A context in which ranks along a data axis may run out of batches at different steps.

    A rank that leaves it waits until all have. Meanwhile it sends its shards, adds zeros to the mean of
    the gradients, and repeats the others' optimizer steps. It does so for every module on these ranks.
    """
    owner = owner_of(module)
    if owner is None:
        raise ShardingError("join needs the module that was compiled.\n  Pass what sw.compile returned.")
    rt = owner.model.rt if owner.device_mesh is not None else None
    if rt is None or rt.everyone is None or not rt.has_other_batches or rt.everyone.updater is not None:
        yield
        return
    everyone = rt.everyone
    everyone.updater = updater = Updater(rt, everyone)
    try:
        yield
        updater.serve_the_others()
    except Exception as error:
        everyone.fail(Activity("finish sw.join"), error, rt.peers)
        raise
    finally:
        everyone.updater = None
        everyone.set_joined(frozenset())

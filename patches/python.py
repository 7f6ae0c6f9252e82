"""Changes to Python itself and to its standard library."""

import builtins
import cProfile
import gc
import linecache
import logging
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any


@contextmanager
def paused_gc() -> Iterator[None]:
    """Pause the garbage collector, which would double the time of work that makes many lasting objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def unfreeze_gc() -> None:
    """Undo `gc.freeze`, so that `gc.get_objects` lists every object."""
    gc.unfreeze()


@contextmanager
def profile_hook(hook: Callable[[FrameType, str, Any], object] | None) -> Iterator[None]:
    """Make `hook` this thread's profile function. With None it has none."""
    before = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        # cProfile's hook is no Python function, and only its owner can put it back.
        before.enable() if isinstance(before, cProfile.Profile) else sys.setprofile(before)


@contextmanager
def redirected_print(redirect: Callable[[FrameType], Callable[..., None] | None]) -> Iterator[None]:
    """Send each `print` to the function that `redirect` gives for the calling frame, if it gives one."""
    plain_print = builtins.print

    def print_or_redirect(*values: object, **options: Any) -> None:
        (redirect(sys._getframe(1)) or plain_print)(*values, **options)

    builtins.print = print_or_redirect
    try:
        yield
    finally:
        builtins.print = plain_print


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Give `owner` these attributes until the block ends."""
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in attributes:
            setattr(owner, name, before[name]) if name in before else delattr(owner, name)


@contextmanager
def shadowed_builtins() -> Iterator[Callable[[dict[str, Any], str, Any], None]]:
    """Give a function that hides a builtin or a global of one Python module, until the block ends."""
    shadowed: list[tuple[dict[str, Any], str, Any, dict[str, Any]]] = []

    def shadow(namespace: dict[str, Any], name: str, value: Any) -> None:
        shadowed.append((namespace, name, value, {name: namespace[name]} if name in namespace else {}))
        namespace[name] = value

    try:
        yield shadow
    finally:
        for namespace, name, value, hidden in shadowed:
            if namespace.get(name) is value:
                namespace.update(hidden) if hidden else namespace.pop(name)


def redirected_logging(
    on_level: Callable[[Any, int, FrameType], None], keeps: Callable[[Any, Any, FrameType], bool]
) -> AbstractContextManager[None]:
    """Report each level that a logger is asked about, and emit no record that `keeps` takes."""
    plain_is_enabled, plain_handle = logging.Logger.isEnabledFor, logging.Logger.handle

    def is_enabled(logger: logging.Logger, level: int) -> bool:
        on_level(logger, level, sys._getframe(1))
        return plain_is_enabled(logger, level)

    def handle(logger: logging.Logger, record: logging.LogRecord) -> None:
        if not keeps(logger, record, sys._getframe(1)):
            plain_handle(logger, record)

    return replaced(logging.Logger, isEnabledFor=is_enabled, handle=handle)


def redirected_imports(
    on_import: Callable[[str, Callable[[], Any], FrameType], Any],
) -> AbstractContextManager[None]:
    """Leave it to `on_import` to call the function that loads a module."""
    machinery = sys.modules["_frozen_importlib"]
    plain_load = machinery._find_and_load

    def load(name: str, *args: Any, **kwargs: Any) -> Any:
        return on_import(name, lambda: plain_load(name, *args, **kwargs), sys._getframe(1))

    return replaced(machinery, _find_and_load=load)


@contextmanager
def ignored_warning(pattern: str) -> Iterator[None]:
    """Hide the warnings whose text starts with a match of `pattern`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", pattern)
        yield


def register_source(filename: str, source: str, owner: object) -> None:
    """Let tracebacks and `inspect` find `source` under `filename`, for as long as `owner` lives."""
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    weakref.finalize(owner, linecache.cache.pop, filename, None)


def add_module_finder(finder: Any) -> None:
    """Make `import` ask `finder` for the modules that it finds nowhere else."""
    sys.meta_path.append(finder)


def prepend_import_path(folder: str) -> None:
    """Make `import` look in `folder` first."""
    sys.path.insert(0, folder)

"""Imports the slow modules once, so that forked ranks have them already."""

import gc
import logging
import os
import signal

import pytest
import torch
import torch._dynamo

import shardwright as sw

os.environ["SHARDWRIGHT_CACHE"] = "off"
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
# Neither CUDA nor the threads that autograd starts for it survive a fork.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Autograd counts the devices once, and tracing makes a CUDA build of torch pretend to have one.
torch.ones((), requires_grad=True).backward()
# A shell's background job starts with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# A thread pool does not survive a fork.
torch.set_num_threads(1)
# Pytest gives a logger that does not propagate its own handlers, for which torch would describe each symbol.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").setLevel(logging.WARNING)
# The fallback would hide a model that has stopped compiling, so a test has to ask for it.
DEFAULTS = dict(sw.compile.__kwdefaults__)
sw.compile.__kwdefaults__["fullgraph"] = True


class _PlainFolders:
    """Pytest would import the clone as a package of its folder's name, and fail for `shardwright-1.0`."""

    def pytest_collect_directory(self, path, parent):
        return pytest.Dir.from_parent(parent, path=path)


def pytest_configure(config):
    # A conftest's own hooks are not asked about the folders above it.
    config.pluginmanager.register(_PlainFolders())


@pytest.fixture(autouse=True)
def _fallback_if_marked(request, monkeypatch):
    if request.node.get_closest_marker("fallback"):
        monkeypatch.setattr(sw.compile, "__kwdefaults__", DEFAULTS)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _warm():
    """A first compile imports much, and a forked rank's garbage collector would copy all that it scans."""
    module = sw.compile(torch.nn.Linear(2, 2))
    for rows in (2, 3):
        module(torch.ones(rows, 2)).sum().backward()
    gc.freeze()
    yield
    gc.unfreeze()

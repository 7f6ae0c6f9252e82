"""Imports the slow modules once, so that forked ranks have them already."""

import os

import pytest
import torch
import torch._dynamo

import shardwright.api.entry  # noqa: F401

os.environ["SHARDWRIGHT_CACHE"] = "off"
# A thread pool does not survive a fork.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)

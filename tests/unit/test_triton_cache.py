"""Triton's cache is on the local disk and private, unless the user has chosen its place."""

import os
import tempfile
from pathlib import Path

import pytest
import torch
import triton

import shardwright as sw
from shardwright.patches import default_triton_cache
from shardwright.runtime.cache_folder import triton_folder


@pytest.fixture(autouse=True)
def _unset(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("TRITON_CACHE_DIR", "TRITON_HOME"):
        # Setting it first makes the fixture undo what the test sets.
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)


def test_a_compiled_kernel_is_kept_in_a_private_local_folder(tmp_path):
    report = sw.explain(lambda x: x.sin() * 2, example_inputs=torch.ones(8), kernels="triton")
    report.kernels[0].compile("sm_90")
    folder = Path(triton.knobs.cache.dir)
    assert folder.parent == tmp_path and folder.stat().st_mode & 0o777 == 0o700
    assert list(folder.rglob("*.cubin"))


@pytest.mark.parametrize("name", ["TRITON_CACHE_DIR", "TRITON_HOME"])
def test_the_users_choice_stands(name, monkeypatch, tmp_path):
    monkeypatch.setenv(name, str(tmp_path / "chosen"))
    default_triton_cache(triton_folder)
    assert Path(triton.knobs.cache.dir).is_relative_to(tmp_path / "chosen")


def test_a_folder_that_others_can_write_is_not_used(tmp_path):
    (usual := Path(triton_folder())).chmod(0o777)
    default_triton_cache(triton_folder)
    assert os.environ["TRITON_CACHE_DIR"] != str(usual)
    assert Path(os.environ["TRITON_CACHE_DIR"]).stat().st_mode & 0o777 == 0o700

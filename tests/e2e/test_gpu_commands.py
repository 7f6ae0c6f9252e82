"""`make test-gpu` and `make bench-gpu` at toy sizes, from a plain copy of the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """Both run at once."""
    copy = tmp_path_factory.mktemp("gpu") / "any name-1"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info"))
    environment = os.environ | {"PYTHONPATH": "", "OMP_NUM_THREADS": "1"}
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    running = {
        target: subprocess.Popen(
            ["make", "-C", copy, target, f"PYTHON={sys.executable}", "ARGS=--toy"], **options
        )
        for target in ("test-gpu", "bench-gpu")
    }
    return {target: (process.communicate()[0], process.returncode) for target, process in running.items()}


def test_test_gpu(outputs):
    text, status = outputs["test-gpu"]
    assert status == 0 and "All passed." in text and "on {'tp': " in text, text


def test_bench_gpu(outputs):
    text, status = outputs["bench-gpu"]
    assert status == 0 and "1.00 times ours" in text, text
    assert text.count("of a copy") > 20 and "SwiGLU: ours" in text

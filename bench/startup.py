"""Times a new process's first step, with a cold and a warm cache, beside `torch.compile`."""

import os
import subprocess
import sys
import tempfile
import time

import torch
from step import llama

import shardwright as sw


def first_step(contender: str) -> float:
    """From before the compiler is imported until backward is done."""
    torch.set_num_threads(1)
    model, ids = llama("small"), torch.randint(4096, (4, 64))
    start = time.perf_counter()
    compiled = sw.compile(model) if contender == "Shardwright" else torch.compile(model)
    compiled(input_ids=ids, labels=ids).loss.backward()
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        caches = {"SHARDWRIGHT_CACHE": f"{folder}/ours", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/theirs"}
        for state in ("cold", "warm"):
            ours, theirs = (
                float(subprocess.check_output([sys.executable, __file__, name], env=os.environ | caches))
                for name in ("Shardwright", "torch.compile")
            )
            print(f"{state}: {ours:.2f} s, torch.compile {theirs:.2f} s: {ours / theirs:.2f} of its time")


if __name__ == "__main__":
    print(first_step(sys.argv[1])) if sys.argv[1:] else main()

"""Times a new process's first step, with a cold and a warm cache, beside `torch.compile`.

On a CPU, Shardwright traces forward and backward and generates no kernels. So does the backend `aot_eager`.
The default backend, Inductor, also generates C++ and builds it, for which it needs a compiler.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from step import llama

import shardwright as sw

# Lambdas, so that each compiler is imported inside the time that is measured.
CONTENDERS: dict[str, Callable[[Any], Any]] = {
    "Shardwright": lambda model: sw.compile(model),
    "torch.compile, aot_eager": lambda model: torch.compile(model, backend="aot_eager"),
    "torch.compile, Inductor": lambda model: torch.compile(model),
}


def first_step(contender: str) -> float:
    """The seconds from before the compiler is imported until backward is done."""
    torch.set_num_threads(1)
    model, ids = llama("small"), torch.randint(4096, (4, 64))
    start = time.perf_counter()
    compiled = CONTENDERS[contender](model)
    compiled(input_ids=ids, labels=ids).loss.backward()
    return time.perf_counter() - start


def in_new_process(contender: str, folder: str) -> float:
    """The seconds of `first_step` in a new process, with the contender's own caches under `folder`."""
    own = f"{folder}/{list(CONTENDERS).index(contender)}"
    caches = {"SHARDWRIGHT_CACHE": f"{own}/shardwright", "TORCHINDUCTOR_CACHE_DIR": f"{own}/inductor"}
    return float(subprocess.check_output([sys.executable, __file__, contender], env=os.environ | caches))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for state in ("cold", "warm"):
            times = {name: in_new_process(name, folder) for name in CONTENDERS}
            ours = times.pop("Shardwright")
            print(f"{state}: Shardwright {ours:.2f} s")
            for name, theirs in times.items():
                print(f"    {name} {theirs:.2f} s: ours takes {ours / theirs:.2f} of its time", flush=True)


if __name__ == "__main__":
    print(first_step(sys.argv[1])) if sys.argv[1:] else main()

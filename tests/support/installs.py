"""Installs a wheel, and then the last commit by its git URL, into a clean environment, and tries each there.

The arguments are more requirements, such as torch==2.13.0.
"""

import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
USE = """
import importlib.util, pathlib, sys, torch, shardwright as sw
assert pathlib.Path(sw.__file__).is_relative_to(sys.prefix), sw.__file__
kernels = "triton" if importlib.util.find_spec("triton") else "aten"
x = torch.randn(4, 8)
torch.testing.assert_close(sw.compile(lambda x: x.softmax(1), kernels=kernels)(x), x.softmax(1))
torch.testing.assert_close(torch.compile(lambda x: x + 1, backend="shardwright")(x), x + 1)
sw.explain(torch.nn.Linear(8, 8), {"dp": 2}, sw.FSDP("dp"), example_inputs=x).save_html("report.html")
print("It compiles with", kernels)
"""


def check_contents(wheel, checkout):
    """It holds every file of every package, and nothing else."""
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    packages = {
        path.parent for path in checkout.rglob("__init__.py") if not path.is_relative_to(checkout / "build")
    }
    files = [*checkout.glob("*.py"), checkout / "py.typed"]
    files += [path for package in packages - {checkout} for path in package.iterdir() if path.is_file()]
    expected = {f"shardwright/{path.relative_to(checkout)}" for path in files}
    assert names == expected, f"the wheel lacks {expected - names} and should not have {names - expected}"
    print(f"{wheel.name} has {len(names)} files, {wheel.stat().st_size >> 10} KiB", flush=True)


def main(folder, requirements):
    def run(program, *arguments):
        print("$", program, *(str(argument).strip().partition("\n")[0] for argument in arguments), flush=True)
        subprocess.run([folder / "env/bin" / program, *arguments], cwd=folder, env=ENVIRONMENT, check=True)

    def try_out():
        run("python", "-c", USE)
        run("shardwright-opt", ROOT / "tests/filecheck/inputs/mlp.mlir", "-t", "triton", "-o", "kernels.py")
        assert "@triton.jit" in (folder / "kernels.py").read_text()
        (folder / "kernels.py").unlink()

    venv.create(folder / "env", with_pip=True)
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "checkout"], check=True)
    run("pip", "wheel", "--quiet", "--no-deps", folder / "checkout")
    (wheel,) = folder.glob("*.whl")
    check_contents(wheel, folder / "checkout")
    run("pip", "install", "--quiet", *requirements, wheel)
    try_out()
    run("pip", "uninstall", "--quiet", "--yes", "shardwright")
    # Older releases of pip refuse a URL without a host.
    url = ROOT.as_uri().replace("file://", "git+file://localhost")
    run("pip", "install", "--quiet", *requirements, f"shardwright[demo] @ {url}")
    run("pip", "uninstall", "--quiet", "--yes", "triton")
    try_out()
    run("shardwright", "demo", "--steps", "2")
    print("All passed.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), sys.argv[1:])

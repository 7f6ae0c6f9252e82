"""Makes `shardwright` mean this checkout once imported, whatever its folder is called, with no install."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

if "shardwright" not in sys.modules:
    spec = importlib.util.spec_from_file_location(
        "shardwright", ROOT / "__init__.py", submodule_search_locations=[str(ROOT)]
    )
    assert spec is not None and spec.loader is not None
    sys.modules["shardwright"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["shardwright"])

"""Finds the folder behind a name on Hugging Face's hub."""

import os
import re
from pathlib import Path

from ...errors import ShardwrightError
from ...runtime.tensors.weights import INDEX
from ...sharding.paths import local_path

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def weights_path(source: str | os.PathLike[str]) -> Path:
    """A local path as it is, or else the downloaded weights of the model with that name."""
    path = local_path(source)
    is_name = (
        isinstance(source, str) and _NAME.fullmatch(source) and path.suffix not in (".safetensors", ".json")
    )
    if not is_name or path.exists():
        return path
    try:
        from huggingface_hub import snapshot_download

        return Path(
            snapshot_download(str(source), allow_patterns=["model*.safetensors", INDEX, "config.json"])
        )
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ShardwrightError(
            f"there are no weights at {path}, and the hub gives none by that name: {reason}\n"
            "  Pass a .safetensors file, a folder, or a model's name. A name needs huggingface_hub."
        ) from error

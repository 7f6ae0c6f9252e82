"""Safetensors files, read a slice at a time and written a tensor at a time."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ...errors import ShardwrightError
from .dtensors import blocks_of, own_part
from .forms import contents_of
from .lazy import Box, LazyTensor

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# A file is mapped into memory, and what is read of it stays resident until it is closed.
_MAPPED_BYTES = 32 << 20
_FORMATS = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {name: dtype for dtype, name in _FORMATS.items()}


def _read(path: Path, name: str, box: Box) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_slice(name)[box] if box else file.get_tensor(name)


def read_into(tensor: Tensor, stored: LazyTensor) -> None:
    """Read what this rank holds of `tensor`, and nothing else if `stored` can be read in blocks."""
    local = own_part(tensor)
    if whole := contents_of(tensor):
        # Also on a rank whose shard is empty.
        whole.writes += 1
    if not stored.dim():
        local.copy_(stored.whole())
    elif local.numel():
        read = stored.read if stored.is_blockwise else stored.whole().__getitem__
        rows = max(1, _MAPPED_BYTES * len(stored) // (tensor.numel() * tensor.element_size()))
        for place, local_place in blocks_of(tensor):
            for index, part in enumerate(local[local_place].split(rows)):
                start = place[0].start + index * rows
                if part.numel():
                    part.copy_(read((slice(start, start + len(part)), *place[1:])))


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        path = next((path / name for name in (WEIGHTS, INDEX) if (path / name).exists()), path / WEIGHTS)
    if not path.is_file():
        raise ShardwrightError(
            f"there are no weights at {path}.\n  Pass a .safetensors file, or a folder with {WEIGHTS} or its "
            "index, such as huggingface_hub.snapshot_download returns."
        )
    if path.suffix != ".json":
        return [path]
    return [path.parent / name for name in sorted(set(json.loads(path.read_text())["weight_map"].values()))]


def stored_tensors(path: Path) -> dict[str, LazyTensor]:
    """What a file, an index or a Hugging Face folder holds. Only the headers are read."""
    found = {}
    for source in _files(path):
        with safe_open(source, "pt") as file:
            names = file.keys()
            for name, entry in ((name, file.get_slice(name)) for name in names):
                # Any other type is one of packed or quantized numbers.
                dtype = _DTYPES.get(entry.get_dtype(), torch.uint8)
                like = torch.empty(entry.get_shape(), dtype=dtype, device="meta")
                found[name] = LazyTensor.of(like, partial(_read, source, name), [name])
    return found


def header(tensors: Mapping[str, Tensor]) -> bytes:
    """The start of a file in which these tensors' bytes follow in order.

    The library's own writer needs all tensors in memory at once.
    """
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in tensors.items():
        if tensor.dtype not in _FORMATS:
            raise ShardwrightError(f"safetensors cannot hold {name!r}, which is {tensor.dtype}.\n  Cast it.")
        end = offset + tensor.numel() * tensor.element_size()
        entries[name] = {
            "dtype": _FORMATS[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (offset, end),
        }
        offset = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def contents(tensor: Tensor) -> Iterator[bytearray]:
    for part in tensor.contiguous().view(-1).view(torch.uint8).split(_MAPPED_BYTES) if tensor.numel() else ():
        data = bytearray(len(part))
        torch.frombuffer(data, dtype=torch.uint8).copy_(part)
        yield data

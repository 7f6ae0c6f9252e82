"""What a rank's device and links can do: the figures that predictions are made from."""

import json
import os
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from ..errors import ShardingError
from .costs import NETWORK_HOP, NVLINK_HOP, Link, Network
from .json_file import read_json, write_json
from .paths import local_path

FORMAT = "shardwright hardware"
VERSION = 1
CALIBRATED = "local"


@dataclass(frozen=True)
class Hardware:
    """A device and its links. Rates are what real kernels sustain each second, not a data sheet's peaks."""

    name: str
    memory_bytes: float
    # Arithmetic in matrix products, by the width of the elements.
    flops_16: float
    flops_32: float
    flops_64: float
    # Attention's rate as a fraction of that.
    attention_efficiency: float
    # Bytes read and written by an op: within `cache_bytes`, and beyond.
    cache_bandwidth: float
    bandwidth: float
    cache_bytes: float
    # Fixed costs: of a kernel, of a view, and of handing one tensor to or from the caller or a collective.
    op_seconds: float
    view_seconds: float
    tensor_seconds: float
    # The fraction of a collective's time in which its rank can compute.
    overlap: float
    network: Network

    def flops(self, element_bytes: int) -> float:
        if element_bytes <= 2:
            # Cards that have float8 multiply it twice as fast.
            return self.flops_16 * 2 / element_bytes
        return self.flops_32 if element_bytes <= 4 else self.flops_64

    def traffic_seconds(self, count: float) -> float:
        cached = min(count, self.cache_bytes)
        return cached / self.cache_bandwidth + (count - cached) / self.bandwidth

    def slowed(self, factor: float) -> "Hardware":
        """The hardware on which every op takes `factor` times as long, with the same links."""
        rates = ("flops_16", "flops_32", "flops_64", "cache_bandwidth", "bandwidth")
        times = ("op_seconds", "view_seconds", "tensor_seconds")
        changes = {name: getattr(self, name) / factor for name in rates}
        return replace(self, **changes, **{name: getattr(self, name) * factor for name in times})

    def record(self) -> dict[str, Any]:
        links = {name: getattr(self.network, name)._asdict() for name in ("within_node", "between_nodes")}
        return asdict(self) | {"network": asdict(self.network) | links}

    def save(self, path: str | os.PathLike[str]) -> None:
        write_json(path, FORMAT, VERSION, self.record())


def _cluster(name: str, flops: tuple[float, ...], bandwidth: float, nvlink: float, nic: float) -> Hardware:
    """Nodes of eight, from a data sheet's peaks, each derated to what is commonly sustained."""
    memory = 0.85 * bandwidth
    network = Network(Link(8e-6, 0.8 * nvlink, NVLINK_HOP), Link(25e-6, 0.9 * nic, NETWORK_HOP), 8)
    rates = [0.7 * rate for rate in flops]
    return Hardware(
        name, 80e9, rates[0], rates[1], rates[2], 0.5, memory, memory, 0, 3e-6, 0, 0, 0.9, network
    )


# The SXM parts: dense bf16, fp32 and fp64 arithmetic, HBM, NVLink one way, and one InfiniBand port each.
PROFILES = {
    "h100": _cluster("h100", (989e12, 67e12, 67e12), 3.35e12, 450e9, 50e9),
    "a100": _cluster("a100", (312e12, 19.5e12, 19.5e12), 2.039e12, 300e9, 25e9),
}
# One core with gloo. Only its proportions count: it is scaled to a step that has been timed.
_GLOO = Link(2e-4, 1e9, 1e-4)
CPU_CORE = Hardware(
    "cpu", 8e9, 5e10, 5e10, 2.5e10, 0.5, 3e10, 8e9, 1 << 20, 1e-5, 3e-6, 1e-4, 0, Network(_GLOO, _GLOO)
)


def calibration_path() -> Path:
    """Where `shardwright calibrate` leaves the profile that is named "local"."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardwright", "hardware.json")


_MAY_BE_ZERO = ("cache_bytes", "op_seconds", "view_seconds", "tensor_seconds", "overlap", "latency", "hop")


def _number(record: Any, key: str, path: object) -> float:
    value = record.get(key) if isinstance(record, dict) else None
    most = 1 if key == "overlap" else 1e30
    if type(value) not in (int, float) or not 0 <= value <= most or (not value and key not in _MAY_BE_ZERO):  # pyright: ignore
        wanted = "a number from 0 to 1" if key == "overlap" else "a positive number"
        raise ShardingError(f"{path}: {key!r} is {value!r}.\n  Write {wanted}, or run shardwright calibrate.")
    return value  # pyright: ignore[reportReturnType]


def _link(record: Any, usual_hop: float, path: object) -> Link:
    latency, bandwidth = (_number(record, key, path) for key in ("latency", "bandwidth"))
    return Link(latency, bandwidth, _number({"hop": min(usual_hop, latency)} | record, "hop", path))


def hardware_from(record: dict[str, Any], path: object) -> Hardware:
    numbers = [field.name for field in fields(Hardware) if field.name not in ("name", "network")]
    network = record.get("network")
    ranks = max(1, int(_number(network, "node_ranks", path)))
    links = [
        _link(network.get(name), hop, path)  # pyright: ignore[reportOptionalMemberAccess]
        for name, hop in (("within_node", NVLINK_HOP), ("between_nodes", NETWORK_HOP))
    ]
    values = {key: _number(record, key, path) for key in numbers}
    name = str(record.get("name", path))
    return replace(PROFILES["h100"], name=name, network=Network(links[0], links[1], ranks), **values)


def _read(path: Path) -> Hardware:
    return hardware_from(read_json(path, FORMAT, VERSION), path)


def find_hardware(name: object) -> Hardware:
    """A profile that ships, the calibrated one, or the one in a file."""
    if isinstance(name, Hardware):
        return name
    if isinstance(name, str) and name.lower() in PROFILES:
        return PROFILES[name.lower()]
    if name == CALIBRATED:
        if not calibration_path().is_file():
            raise ShardingError("this machine has not been measured.\n  Run shardwright calibrate first.")
        return _read(calibration_path())
    if isinstance(name, str | os.PathLike) and os.path.isfile(local_path(name)):
        return _read(Path(name))
    raise ShardingError(
        f"there is no hardware {name!r}.\n  Use {', '.join(map(repr, PROFILES))}, {CALIBRATED!r} after "
        "shardwright calibrate, or the path of a file that it wrote."
    )


def format_hardware(hardware: Hardware) -> str:
    """The text for a pass's option: a name, or all figures as JSON."""
    return hardware.name if PROFILES.get(hardware.name) == hardware else json.dumps(hardware.record())


def read_hardware(text: str) -> Hardware:
    if not text.startswith("{"):
        return find_hardware(text)
    try:
        return hardware_from(json.loads(text), "hardware")
    except json.JSONDecodeError as error:
        raise ShardingError(f"hardware is not JSON: {error.msg}.\n  Give a name or a file.") from None

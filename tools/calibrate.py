"""`shardwright calibrate`: measures a hardware profile, on all ranks at once as in training."""

import os
import statistics
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..api.entry import compile as compile_module
from ..api.entry import owner_of
from ..api.explain import dry_run
from ..api.plans import FSDP, OneAxis, TensorParallel
from ..api.reporting.report import Report
from ..errors import ShardwrightError
from ..runtime import ops
from ..runtime.comm.communicator import Communicator
from ..runtime.comm.sections import SECTIONS
from ..sharding.costs import NETWORK_HOP, NVLINK_HOP, Link, Network, format_bytes, format_seconds
from ..sharding.hardware import PROFILES, Hardware, calibration_path
from ..sharding.paths import local_path
from .measure import device_type, launch, seconds_of

ROUNDS = 9
ROUND_SECONDS = 0.02
MAX_REPEATS = 2000
CPU_CACHE_BYTES = 1 << 20


def _agreed(value: float) -> float:
    """The mean over the ranks, so that they all go on alike."""
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return statistics.mean(values)


def _time(work: Callable[[], object]) -> float:
    work()
    repeats = max(1, min(MAX_REPEATS, int(ROUND_SECONDS / _agreed(seconds_of(work)))))

    def run() -> None:
        for _ in range(repeats):
            work()

    return _agreed(statistics.median(seconds_of(run) for _ in range(ROUNDS)) / repeats)


def _flops(dtype: torch.dtype, rows: int, device: torch.device) -> float:
    """The FLOP/s of a linear layer's three products."""
    width, hidden = rows, 2 * rows + rows // 2
    shapes = ((rows, width), (hidden, width), (rows, hidden))
    x, weight, grad = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    return 6 * rows * width * hidden / _time(lambda: (x @ weight.t(), grad @ weight, grad.t() @ x))


def _attention_flops(dtype: torch.dtype, length: int, device: torch.device) -> float:
    q = torch.randn(2, length, 8, 64, device=device).to(dtype).transpose(1, 2)

    def work() -> None:
        output, sums, *_ = ops.attention(q, q, q, scale=0.125, causal=False)
        ops.attention_backward(q, output, sums, q, q, q, scale=0.125, causal=False)

    return 14 * q.numel() * length / _time(work)


def _bandwidth(count: int, copies: int, device: torch.device) -> float:
    """The bytes a second of products of `count`-byte tensors. Many copies leave the cache between turns."""
    tensors = [torch.ones(count // 4, device=device) for _ in range(copies)]

    def work() -> None:
        # In place, since fresh pages would cost more than the products.
        for a, b in pairwise(tensors):
            b.mul_(a)

    return 3 * count * (copies - 1) / _time(work)


def _link(rt: Communicator, axis: str, work: Callable[[], object], hop: float) -> tuple[Link, float]:
    """The link along `axis`, and the fraction of a transfer that `work` can hide. Its `hop` is assumed."""
    ways = rt.mesh.size(axis)

    def exchange(piece: torch.Tensor, between: Callable[[], object] = tuple) -> None:
        cut = (0, 1, len(piece) * ways, 1)
        # As in a generated program, the collectives run beside the work and meet nobody first.
        with SECTIONS:
            gather = rt.all_gather(axis, [piece], [cut], 0)
            between()
            scatter = rt.reduce_scatter(axis, gather.wait(), [("avg", cut)], 1)
            between()
            scatter.wait()

    small, large = (
        torch.ones(16, device=rt.device),
        torch.ones((1 << 24 if rt.device.type == "cuda" else 1 << 20) // ways, device=rt.device),
    )
    latency, alone = _time(lambda: exchange(small)) / 2, _time(lambda: exchange(large)) / 2
    hidden = alone + (busy := _time(work)) - _time(lambda: exchange(large, work)) / 2
    # What was measured includes this ring's hops.
    hop = min(hop, latency / (ways - 1))
    link = Link(latency - (ways - 2) * hop, large.nbytes * (ways - 1) / max(alone - latency, alone / 10), hop)
    return link, min(1.0, max(0.0, hidden / min(alone, busy)))


def _fitted(
    model: nn.Module, x: torch.Tensor, mesh: DeviceMesh, plan: OneAxis, profile: Callable[[float], Hardware]
) -> float:
    """The seconds at which `profile` predicts what the model's compiled step really takes."""
    # Both have the usual schedule, since one that is tuned would hide the cost.
    run = dry_run(model, mesh, plan, x, {}, None)
    without, with_one = (Report("", *run, profile(seconds)).step_seconds for seconds in (0.0, 1.0))
    if owner := owner_of(compile_module(model, mesh, plan)):
        owner.learner.is_learning = False
    seconds = _time(lambda: (model(x).sum().backward(), model.zero_grad()))
    return max(0.0, (seconds - without) / (with_one - without))


def _with_host_costs(hardware: Hardware, mesh: DeviceMesh) -> Hardware:
    """`hardware` with two costs that only whole steps show: handing tensors over, and the slowest rank."""
    many = nn.Sequential(*(nn.Linear(16, 16) for _ in range(24)))
    seconds = _fitted(
        many, torch.ones(4, 16), mesh, FSDP("ranks"), lambda s: replace(hardware, tensor_seconds=s)
    )
    handing, network = replace(hardware, tensor_seconds=seconds), hardware.network

    def waiting(seconds: float) -> Hardware:
        links = [
            link._replace(latency=link.latency + seconds)
            for link in (network.within_node, network.between_nodes)
        ]
        return replace(handing, network=Network(links[0], links[1], network.node_ranks))

    if mesh.size() == 1:
        return handing
    layers = [part for _ in range(6) for part in (nn.Linear(256, 768), nn.GELU(), nn.Linear(768, 256))]
    return waiting(
        _fitted(nn.Sequential(*layers), torch.ones(256, 256), mesh, TensorParallel("ranks"), waiting)
    )


def measure(node_ranks: int) -> Hardware:
    """Measure the hardware. Call it on every rank of a process group with `node_ranks` on each machine."""
    kind, ranks = "cuda" if "nccl" in dist.get_backend() else "cpu", dist.get_world_size()
    mesh = init_device_mesh(kind, (ranks // node_ranks, node_ranks), mesh_dim_names=("nodes", "node"))
    rt, on_gpu = Communicator.on(mesh), kind == "cuda"
    device, rows, usual = rt.device, 4096 if on_gpu else 512, torch.bfloat16 if on_gpu else torch.float32
    # Most CPUs emulate 16-bit arithmetic, slowly.
    flops = {
        dtype: _flops(dtype, rows if on_gpu or dtype == usual else rows // 4, device)
        for dtype in (torch.bfloat16, torch.float32, torch.float64)
    }
    tiny, square = torch.ones(4, 4, device=device), torch.ones(rows, rows, device=device, dtype=usual)
    bandwidth = _bandwidth(1 << 28, 3, device) if on_gpu else _bandwidth(1 << 22, 24, device)
    links = {
        axis: _link(rt, axis, lambda: square @ square, hop)
        for axis, hop in (("nodes", NETWORK_HOP), ("node", NVLINK_HOP))
        if rt.mesh.size(axis) > 1
    }
    # A link that these ranks do not have is taken from the H100 cluster.
    shipped = PROFILES["h100"]
    within, overlap = links.get("node") or (shipped.network.within_node, shipped.overlap)
    between, overlap = links.get("nodes") or (shipped.network.between_nodes if on_gpu else within, overlap)
    if on_gpu:
        name, memory = torch.cuda.get_device_name(), 0.93 * torch.cuda.mem_get_info()[1]
    else:
        name, memory = "cpu", os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / node_ranks
    hardware = Hardware(
        name,
        round(memory),
        *flops.values(),
        attention_efficiency=_attention_flops(usual, rows // 2, device) / flops[usual],
        cache_bandwidth=bandwidth if on_gpu else _bandwidth(CPU_CACHE_BYTES // 4, 5, device),
        bandwidth=bandwidth,
        cache_bytes=0 if on_gpu else CPU_CACHE_BYTES,
        op_seconds=_time(lambda: [(tiny @ tiny + tiny).sum(0) for _ in range(20)]) / 60,
        # On a GPU the host runs ahead of the device, which hides its own work.
        view_seconds=0.0 if on_gpu else _time(lambda: [tiny.t().reshape(4, 4) for _ in range(30)]) / 60,
        tensor_seconds=0.0,
        overlap=overlap,
        network=Network(within, between, node_ranks),
    )
    if on_gpu:
        return hardware
    return _with_host_costs(hardware, init_device_mesh(kind, (ranks,), mesh_dim_names=("ranks",)))


def _measure_and_save(path: str, node_ranks: int) -> None:
    hardware = measure(node_ranks)
    if dist.get_rank() == 0:
        hardware.save(path)
        link = hardware.network.within_node
        print(
            f"{hardware.name}, {dist.get_world_size()} ranks\n"
            f"  matmul  {hardware.flops_16 / 1e9:,.0f} GFLOP/s in bf16, "
            f"{hardware.flops_32 / 1e9:,.0f} in fp32\n"
            f"  memory  {format_bytes(hardware.bandwidth)}/s, {format_bytes(hardware.memory_bytes)} a rank\n"
            f"  link    {format_bytes(link.bandwidth)}/s after {format_seconds(link.latency)}, "
            f"{hardware.overlap:.0%} of it beside compute\n"
            f"Wrote {path}"
        )


def calibrate(path: str | None = None, ranks: int | None = None) -> None:
    """Measure a profile and save it.

    It starts its own ranks, unless torchrun has, which is how to measure the links between machines.
    """
    target = os.path.abspath(local_path(path or calibration_path()))
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
    except OSError as error:
        raise ShardwrightError(f"cannot write {target}: {error.strerror}.\n  Pass another path.") from None
    if os.path.isdir(target) or not os.access(os.path.dirname(target), os.W_OK):
        raise ShardwrightError(f"cannot write {target}.\n  Pass the path of a file in a folder of yours.")
    if "LOCAL_WORLD_SIZE" not in os.environ:
        ranks = ranks or torch.cuda.device_count() or 2
        if launch(ranks, _measure_and_save, target, ranks):
            raise ShardwrightError("a rank died while measuring.\n  Try fewer, with --ranks.")
        return
    ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpu := device_type(ranks) == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    _measure_and_save(target, ranks)
    dist.destroy_process_group()

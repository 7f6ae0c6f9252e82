"""Buckets through NCCL's calls, on any device: their values, their launches and their copies."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# A shape, the dimension that is cut, and a dtype. The first two are large, and even on up to four ranks.
FORMS = [
    ((1200, 1024), 0, torch.float32),
    ((2400, 1024), 0, torch.bfloat16),
    ((1001, 1100), 0, torch.float32),
    ((64, 5, 4096), 1, torch.float32),
    ((12,), 0, torch.float32),
    ((1, 7), 0, torch.float32),
    ((3, 10), 1, torch.float32),
    ((0, 4), 0, torch.float32),
    ((9,), 0, torch.bfloat16),
]


class Launches(TorchDispatchMode):
    """Notes each call of a process group, and the addresses of the tensors that it is given."""

    def __init__(self):
        super().__init__()
        self.names, self.addresses = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            self.names.append(op.overloadpacket.__name__)
            self.addresses |= {leaf.data_ptr() for leaf in tree_leaves(args) if torch.is_tensor(leaf)}
        return op(*args, **kwargs or {})


def terms_of(rank, device):
    """Small whole numbers, whose sums are exact."""
    generator = torch.Generator().manual_seed(rank)
    return [torch.randint(9, shape, generator=generator).to(device, dtype) for shape, _, dtype in FORMS]


def piece_of(whole, dim, along):
    length = -(-whole.shape[dim] // along.size)
    return whole[
        (slice(None),) * dim + (slice(along.index * length, (along.index + 1) * length),)
    ].contiguous()


def _check(start, given, expected, launches=1, uncopied=2):
    with Launches() as seen:
        results = start(given)()
    torch.testing.assert_close(results, expected)
    assert len(seen.names) == launches and not {"send", "recv_"} & {*seen.names}, seen.names
    assert {tensor.data_ptr() for tensor in (*given[:uncopied], *results[:uncopied])} <= seen.addresses


def check_buckets(along, device):
    """`along` is the `NativeCollectives` of up to four ranks."""
    terms = [terms_of(rank, device) for rank in range(along.size)]
    wholes, own, sums = terms[0], terms[along.index], [sum(column) for column in zip(*terms)]
    cuts = [(dim, 1, shape[dim], 1) for shape, dim, _ in FORMS]

    def pieces(tensors):
        return [piece_of(tensor, cut[0], along) for tensor, cut in zip(tensors, cuts)]

    def scatter(reductions):
        return lambda given: along.reduce_scatter(given, [*zip(reductions, cuts)], 0)

    def reduce(given):
        return along.all_reduce(given, ["sum"] * len(given), 0, range(len(given)))

    means = [total / along.size for total in sums]
    _check(lambda given: along.all_gather(given, cuts, 0), pieces(wholes), wholes)
    _check(scatter(["sum"] * len(own)), own, pieces(sums))
    # A launch has one reduction. A backend without an average is sent scaled copies.
    mixed = scatter(["avg"] * 3 + ["sum"] * (len(own) - 3))
    _check(mixed, own, pieces(means[:3] + sums[3:]), 2, 2 if along.launcher.can_average else 0)
    floats = [index for index, tensor in enumerate(own) if tensor.dtype == torch.float32]
    _check(reduce, [own[index].clone() for index in floats], [sums[index] for index in floats])
    # Torch's grouped all-reduce takes one dtype.
    _check(reduce, [tensor.clone() for tensor in own], sums, launches=2)
    waves = [own[0] * 1j, own[4] + 1j]
    _check(reduce, waves, [sums[0] * 1j, sums[4] + along.size * 1j])
    for chosen in (wholes[2:3], wholes[5:8]):
        turns = [((0, 1, whole.shape[0], 1), (1, 1, whole.shape[1], 1)) for whole in chosen]
        given, expected = ([piece_of(whole, dim, along) for whole in chosen] for dim in (0, 1))
        _check(lambda given, turns=turns: along.all_to_all(given, turns, 0), given, expected, uncopied=0)

"""Torch's own operator samples, with their operands as parameters in random layouts on two ranks.

python tests/support/operator_sweep.py [--samples N] [NAME ...]
"""

import argparse
import copy
import random
import sys
import traceback
import warnings
from collections import Counter

import torch
from ranks import on_ranks
from reference import assert_close, random_layouts, tensors_in, whole
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

import shardwright as sw

OPERATORS = {
    f"{op.name}.{op.variant_test_name}".rstrip("."): op
    for op in op_db
    if op.supports_autograd
    and torch.float32 in op.supported_dtypes("cpu") & op.supported_backward_dtypes("cpu")
}
# Factorizations and solvers amplify the rounding of sums that are taken in another order.
TOLERANCE = 1e-4


class Call(nn.Module):
    def __init__(self, function, sample):
        super().__init__()
        leaves, self.spec = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.function = function
        self.leaves = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        self.names = {
            index: f"operand{index}" for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)
        }
        for index, name in self.names.items():
            value = leaves[index].detach().clone()
            if leaves[index].requires_grad:
                self.register_parameter(name, nn.Parameter(value))
            else:
                self.register_buffer(name, value)

    def forward(self):
        leaves = [
            getattr(self, self.names[i]) if i in self.names else leaf for i, leaf in enumerate(self.leaves)
        ]
        first, args, kwargs = tree_unflatten(leaves, self.spec)
        return self.function(first, *args, **kwargs)


def observe(module):
    outputs = tensors_in(module())
    generator = torch.Generator().manual_seed(1)
    trained = [output for output in outputs if output.requires_grad]
    if trained:
        torch.autograd.backward(trained, [torch.randn(t.shape, generator=generator).to(t) for t in trained])
    return [*outputs, *(whole(parameter.grad) for parameter in module.parameters()), *module.buffers()]


def samples_of(name, count, device):
    torch.manual_seed(0)
    samples = list(OPERATORS[name].sample_inputs(device, torch.float32, requires_grad=True))
    return random.Random(name).sample(samples, min(count, len(samples)))


def verdict(mesh, name, index, sample, fullgraph=True):
    """ "right", "eager" if right by the fallback, "refused" with an error, "wrong", or None if eager cannot run it either."""
    try:
        module = Call(OPERATORS[name].op, sample)
        expected = observe(copy.deepcopy(module))
    except Exception:
        return None, ""
    try:
        plan = [sw.TensorParallel("tp", random_layouts(module, f"{name} {index}"))] if mesh else ()
        sw.compile(module, mesh, plan, batch="global", fullgraph=fullgraph)
        for position, pair in enumerate(zip(observe(module), expected, strict=True)):
            assert_close(*pair, f"result {position}", TOLERANCE, scale=0.1)
    except sw.ShardwrightError as error:
        if fullgraph and (found := verdict(mesh, name, index, sample, False))[0] != "refused":
            return ("eager", str(error).partition("\n")[0]) if found[0] == "right" else found
        return "refused", str(error).partition("\n")[0]
    except Exception:
        return "wrong", traceback.format_exc(limit=-2)
    return "right", ""


def sweep(mesh, names, count, device="cpu"):
    """For each operator, the verdict of its worst sample."""
    warnings.simplefilter("ignore")
    verdicts = {}
    for name in names:
        samples = samples_of(name, count, device)
        found = [verdict(mesh, name, index, sample) for index, sample in enumerate(samples)]
        if found := [item for item in found if item[0]]:
            verdicts[name] = max(
                found, key=lambda item: ("right", "eager", "refused", "wrong").index(item[0])
            )
    return verdicts


def run(names, count):
    verdicts = {}
    for first in range(0, len(names), 25):
        ranks = on_ranks({"tp": 2}, sweep, names[first : first + 25], count)
        verdicts |= ranks[0] | {name: item for name, item in ranks[1].items() if item[0] == "wrong"}
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPERATORS))
    parser.add_argument("--samples", type=int, default=6, help="samples for each operator")
    options = parser.parse_args()
    torch.set_num_threads(1)
    verdicts = run(options.names, options.samples)
    for name, (outcome, detail) in verdicts.items():
        if outcome != "right":
            print(f"{outcome}: {name}: {detail}")
    counts = Counter(outcome for outcome, _ in verdicts.values())
    print(
        f"{len(verdicts)} operators: {counts['right']} right, {counts['eager']} right by the fallback, "
        f"{counts['refused']} refused, {counts['wrong']} wrong"
    )
    return int(counts["wrong"] + counts["refused"] > 0 or counts["right"] < 0.95 * len(verdicts))


if __name__ == "__main__":
    import shardwright.api.entry

    sys.exit(main())

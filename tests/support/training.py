"""What the tests of whole training runs share."""

import gc

from models import text_batch

from shardwright.dialects.ops import collective_of
from shardwright.dialects.sw import functions, parse_module

# Adam divides by the gradient's size, so with a smaller `eps` it would magnify rounding noise.
ADAM = {"lr": 1e-2, "eps": 1e-3}


def own_loss(outputs):
    return outputs.loss


def batch_at(step):
    return text_batch(seed=step) | {"use_cache": False}


def train(model, optimizer, steps, scheduler=None):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        loss = model(**batch_at(step)).loss
        loss.backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
        losses.append(loss.item())
    return losses


def _status_bytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))


def resident_growth(action):
    """By how many bytes the process's resident memory, mapped files included, peaks during `action`."""
    gc.collect()
    with open("/proc/self/clear_refs", "w") as control:
        control.write("5")
    before = _status_bytes("VmRSS")
    action()
    return _status_bytes("VmHWM") - before


def sent_types(report):
    """By kind of collective, the element types that it sends."""
    found = {}
    for op in functions(parse_module(report.ir()))[0].ops():
        if collective := collective_of(op):
            found.setdefault(collective.kind, set()).update(tensor.dtype for tensor in collective.to)
    return found

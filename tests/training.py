"""What the tests of whole training runs share."""

import gc

import torch
from models import text_batch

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


def peak_bytes(action):
    """The most that torch's allocator holds during `action`, beyond what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak

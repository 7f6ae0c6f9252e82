"""What `run.py` runs of whole training scripts on a mesh: ranks that differ, and `Trainer`."""

import copy
import importlib.util
from functools import partial

import torch
from reference import TOLERANCE, assert_same_gradients, assert_same_state, plan_for
from torch import nn

import shardwright as sw


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.extra, self.last = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, is_deep):
        x = self.first(x).tanh()
        return self.last(self.extra(x) if is_deep else x).square().mean()


def _branches(device, mesh):
    eager = Branches().to(device)
    batches = [torch.randn(3 + rank, 16).to(device) for rank in range(mesh.size())]
    return sw.compile(copy.deepcopy(eager), mesh, plan_for(mesh)), eager, batches


def different_paths(device, mesh):
    model, eager, batches = _branches(device, mesh)
    model(batches[mesh.get_rank()], mesh.get_rank() == 0).backward()
    for rank, batch in enumerate(batches):
        (eager(batch, rank == 0) / len(batches)).backward()
    assert_same_gradients(model, eager)


def joining(device, mesh):
    """The first rank has one batch more than the others."""
    model, eager, batches = _branches(device, mesh)
    ours, theirs = (torch.optim.SGD(module.parameters(), 0.1) for module in (model, eager))
    with sw.join(model):
        for _ in range(1 if mesh.get_rank() else 2):
            ours.zero_grad()
            model(batches[mesh.get_rank()], True).backward()
            ours.step()
    for present in (batches, batches[:1]):
        theirs.zero_grad()
        (sum(eager(batch, True) for batch in present) / len(batches)).backward()
        theirs.step()
    assert_same_state(model, eager)


def trainer(device, mesh, folder, dtype):
    """Each step takes all the rows, so their order makes no difference."""
    import transformers as hf
    from trainers import as_launched, batches_of, small_llama, token_rows, tokenizer

    as_launched(mesh)
    eager, collate = small_llama().to(device), hf.DataCollatorForSeq2Seq(tokenizer())
    rows = [{"input_ids": row, "labels": [-100, *row[1:]]} for row in token_rows(4 * batches_of(mesh))]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2}
    options |= {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "disable_tqdm": True}
    options |= {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16, "use_cpu": device == "cpu"}
    arguments = hf.TrainingArguments(folder, save_strategy="no", **options)
    adapted = sw.adapt(hf.Trainer(copy.deepcopy(eager), arguments, collate, rows), mesh, plan_for(mesh))
    adapted.remove_callback(hf.PrinterCallback)
    adapted.train()
    for _ in range(2):
        eager.zero_grad()
        eager(**collate(rows).to(device)).loss.backward()
        nn.utils.clip_grad_norm_(eager.parameters(), arguments.max_grad_norm)
        torch.optim.SGD(eager.parameters(), arguments.learning_rate).step()
    assert_same_state(adapted.model, eager, TOLERANCE[dtype])


def on_a_mesh(device, mesh, folder):
    if mesh.mesh_dim_names == ("dp",):
        yield "different paths", partial(different_paths, device, mesh)
        yield "sw.join", partial(joining, device, mesh)
    if all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            yield f"Trainer in {dtype}", partial(trainer, device, mesh, f"{folder}/trainer", dtype)

"""Forward and backward of whole models on one GPU. Each contender has a copy of the model."""

import copy
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import decoder
import torch
import torch.distributed as dist
from gpu_timing import DEVICE, require_close, seconds, torch_compiled
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import shardwright as sw
from shardwright.tools.measure import peak_bytes

ROUNDS, STEPS_A_ROUND = 5, 5
FSDP_RANKS = 8
KERNELS = "triton"


class Contender(NamedTuple):
    model: nn.Module
    step: Callable[[], Tensor]
    first_seconds: float


_ALONE: Mapping[str, Callable[[Any], Any]] = {
    "eager": lambda model: model,
    "torch.compile": torch_compiled,
    "ours": partial(sw.compile, kernels=KERNELS, outputs="loss"),
}


def _started(
    original: nn.Module, loss_of: Callable[[Any], Tensor], ways: Mapping[str, Any], compared: int | None
) -> dict[str, Contender]:
    """After a first step, whose loss and first `compared` gradients must be those of the first way."""

    def step(model: nn.Module, run: Any) -> Tensor:
        model.zero_grad()
        (loss := loss_of(run)).backward()
        return loss.detach()

    contenders, expected = {}, []
    for name, prepare in ways.items():
        model, start = copy.deepcopy(original), time.perf_counter()
        own_step = partial(step, model, prepare(model))
        results = [own_step().cpu(), *[parameter.grad for parameter in model.parameters()][: compared or 0]]
        contenders[name] = Contender(model, own_step, time.perf_counter() - start)
        if compared is not None:
            require_close(name, results, expected := expected or results)
        model.zero_grad()
    return contenders


def _llama(toy: bool) -> tuple[nn.Module, Callable[[Any], Tensor]]:
    sizes, shape = (decoder.TOY._replace(layers=1), (2, 8)) if toy else (decoder.Sizes(layers=4), (2, 2048))
    torch.manual_seed(0)
    with torch.device(DEVICE):
        ids, labels = torch.randint(sizes.vocabulary, (2, *shape))
        return decoder.Llama(sizes), lambda run: run(ids, labels)


def llama(toy: bool) -> dict[str, Contender]:
    model, loss_of = _llama(toy)
    return _started(model.bfloat16(), loss_of, _ALONE, compared=10)


def fsdp(toy: bool) -> dict[str, Contender]:
    """Torch's fake backend sends nothing, so this times all but the messages. Its results are wrong."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=FSDP_RANKS)
    mesh, types = (
        init_device_mesh(DEVICE, (FSDP_RANKS,), mesh_dim_names=("dp",)),
        (torch.bfloat16, torch.float32),
    )

    def fsdp2(model: Any, compiles: bool) -> Any:
        for layer in model.layers if compiles else ():
            layer.compile(backend="inductor" if DEVICE == "cuda" else "aot_eager")
        for unit in (*model.layers, model):
            fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(*types))
        return model

    plan = [sw.FSDP("dp", param_dtype=types[0], reduce_dtype=types[1])]
    ways = {
        "FSDP2": partial(fsdp2, compiles=False),
        "FSDP2, compiled": partial(fsdp2, compiles=True),
        "ours": partial(sw.compile, mesh=mesh, plan=plan, kernels=KERNELS),
    }
    return _started(*_llama(toy), ways, compared=None)


def hugging_face(family: str, shape: tuple[int, int], toy: bool, **sizes: int) -> dict[str, Contender]:
    """Unedited, with its default dropout. BERT runs under autocast, and the others in bf16."""
    import transformers as hf

    tiny = {"num_hidden_layers": 1, "hidden_size": 96, "num_attention_heads": 8, "vocab_size": 99}
    config = hf.AutoConfig.for_model(family, use_cache=False, **sizes | (tiny if toy else {}))
    is_bert = family == "bert"
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = (hf.AutoModelForMaskedLM if is_bert else hf.AutoModelForCausalLM).from_config(config).train()
        ids = torch.randint(config.vocab_size, (2, 8) if toy else shape)

    def loss_of(run: Any) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_bert):
            return run(input_ids=ids, labels=ids).loss

    # Each contender draws other masks.
    return _started(model if is_bert else model.bfloat16(), loss_of, _ALONE, 10 if family == "llama" else 0)


_LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8, "vocab_size": 128256}
STEPS: dict[str, Callable[[bool], dict[str, Contender]]] = {
    "Llama, 4 layers of 8B's, 2 x 2,048 tokens": llama,
    "Hugging Face's Llama, 8 layers of 1B's, 4 x 2,048 tokens": partial(
        hugging_face, "llama", (4, 2048), num_hidden_layers=8, **_LLAMA_1B
    ),
    "Hugging Face's GPT-2, 16 x 1,024 tokens": partial(hugging_face, "gpt2", (16, 1024)),
    "Hugging Face's BERT, 64 x 512 tokens": partial(hugging_face, "bert", (64, 512)),
    f"The first Llama on one of {FSDP_RANKS} FSDP ranks, with no messages": fsdp,
}


def report(title: str, contenders: Mapping[str, Contender]) -> None:
    """They take turns, since the card's clock falls as it warms."""
    rounds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS if DEVICE == "cuda" else 1):
        for name, contender in contenders.items():
            rounds[name].append(seconds(contender.step, STEPS_A_ROUND, device_only=False))
            contender.model.zero_grad()
    print(f"\n{title}")
    for name, (model, step, first) in contenders.items():
        taken, peak = statistics.median(rounds[name]), peak_bytes(model, step) if DEVICE == "cuda" else 0
        ratio = statistics.median(theirs / ours for theirs, ours in zip(rounds[name], rounds["ours"]))
        print(
            f"    {name:<18}{taken * 1e3:9.2f} ms, {ratio:.2f} times ours, peak {peak / 2**30:.1f} GiB, "
            f"first step {first:.0f} s",
            flush=True,
        )
        model.zero_grad()

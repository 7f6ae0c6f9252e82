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
from gpu_timing import BACKEND, DEVICE, require_close, seconds, torch_compiled
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import shardwright as sw
from shardwright.tools.measure import peak_bytes

ROUNDS, STEPS_A_ROUND = 5, 5
FSDP_RANKS = 8
KERNELS = "triton"
PARAM_DTYPE, REDUCE_DTYPE = torch.bfloat16, torch.float32


class Contender(NamedTuple):
    """One way to run a step, with its own model and the time that its first step took."""

    model: nn.Module
    step: Callable[[], Tensor]
    first_seconds: float


def _ours(model: nn.Module) -> Any:
    return sw.compile(model, kernels=KERNELS, outputs="loss")


def _loss_function(model: Any) -> Callable[..., Tensor]:
    """A function from a batch to a Hugging Face model's loss, which drops its other outputs."""
    return lambda **batch: model(**batch).loss


def _with_flex_attention(model: Any) -> Callable[..., Tensor]:
    model.set_attn_implementation("flex_attention")
    return torch_compiled(_loss_function(model))


HUGGING_FACE_WAYS: Mapping[str, Callable[[Any], Callable[..., Tensor]]] = {
    "eager": _loss_function,
    # The logits are dropped inside the compiled function, as they are under `outputs="loss"`.
    "torch.compile": lambda model: torch_compiled(_loss_function(model)),
    "torch.compile, with logits": lambda model: _loss_function(torch_compiled(model)),
    "ours": lambda model: _loss_function(_ours(model)),
}


def _started(
    original: nn.Module, loss_of: Callable[[Any], Tensor], ways: Mapping[str, Any], compared: int | None
) -> dict[str, Contender]:
    """A contender for each of `ways`, after its first step.

    That step's loss and first `compared` gradients must be those of the first way. None compares nothing.
    """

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
        torch.cuda.empty_cache()
    return contenders


def _llama(toy: bool) -> tuple[nn.Module, Callable[[Any], Tensor]]:
    sizes, shape = (decoder.TOY._replace(layers=1), (2, 8)) if toy else (decoder.Sizes(layers=4), (2, 2048))
    torch.manual_seed(0)
    with torch.device(DEVICE):
        ids, labels = torch.randint(sizes.vocabulary, (2, *shape))
        return decoder.Llama(sizes), lambda run: run(ids, labels)


def llama(toy: bool) -> dict[str, Contender]:
    """The contenders on a bf16 Llama that returns only its loss."""
    model, loss_of = _llama(toy)
    ways = {"eager": lambda model: model, "torch.compile": torch_compiled, "ours": _ours}
    return _started(model.bfloat16(), loss_of, ways, compared=10)


def fsdp2(model: decoder.Llama, mesh: DeviceMesh, reduce: torch.dtype = REDUCE_DTYPE) -> nn.Module:
    """The model under FSDP2, with one unit for each layer and one for the rest."""
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(PARAM_DTYPE, reduce))
    return model


def fsdp2_layers_compiled(
    model: decoder.Llama, mesh: DeviceMesh, reduce: torch.dtype = REDUCE_DTYPE
) -> nn.Module:
    """The model under FSDP2 with each layer compiled, and the embedding, output layer and loss in eager."""
    for layer in model.layers:
        layer.compile(backend=BACKEND)
    return fsdp2(model, mesh, reduce)


def fsdp2_compiled(model: decoder.Llama, mesh: DeviceMesh, reduce: torch.dtype = REDUCE_DTYPE) -> nn.Module:
    """The model under FSDP2 with all of its ops compiled. FSDP2's hooks run between the graphs."""
    model.embed, model.loss = torch_compiled(model.embed), torch_compiled(model.loss)
    return fsdp2_layers_compiled(model, mesh, reduce)


def fsdp(toy: bool) -> dict[str, Contender]:
    """The contenders on one FSDP rank of torch's fake backend, which sends nothing.

    This times all but the messages, and its results are wrong.
    """
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=FSDP_RANKS)
    mesh = init_device_mesh(DEVICE, (FSDP_RANKS,), mesh_dim_names=("dp",))
    plan = [sw.FSDP("dp", param_dtype=PARAM_DTYPE, reduce_dtype=REDUCE_DTYPE)]
    ways = {
        "FSDP2": partial(fsdp2, mesh=mesh),
        "FSDP2, all compiled": partial(fsdp2_compiled, mesh=mesh),
        "FSDP2, layers compiled": partial(fsdp2_layers_compiled, mesh=mesh),
        "ours": partial(sw.compile, mesh=mesh, plan=plan, kernels=KERNELS),
    }
    return _started(*_llama(toy), ways, compared=None)


def hugging_face(
    family: str, shape: tuple[int, int], toy: bool, is_padded: bool = False, **sizes: int
) -> dict[str, Contender]:
    """The contenders on an unedited Hugging Face model, with its default dropout.

    BERT runs under autocast, and the others in bf16. Padding takes up to half of a row, at its end.
    """
    import transformers as hf

    tiny = {"num_hidden_layers": 1, "hidden_size": 96, "num_attention_heads": 8, "vocab_size": 99}
    config = hf.AutoConfig.for_model(family, use_cache=False, **sizes | (tiny if toy else {}))
    is_bert, ways, (rows, length) = family == "bert", dict(HUGGING_FACE_WAYS), (2, 8) if toy else shape
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = (hf.AutoModelForMaskedLM if is_bert else hf.AutoModelForCausalLM).from_config(config).train()
        ids = torch.randint(config.vocab_size, (rows, length))
        is_token = torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]
    batch = {"input_ids": ids, "labels": ids}
    if is_padded:
        batch |= {"attention_mask": is_token.long(), "labels": ids.masked_fill(~is_token, -100)}
    # Flex attention has no backward on a CPU.
    if is_padded and DEVICE == "cuda":
        ways["torch.compile, flex"] = _with_flex_attention

    def loss_of(run: Any) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_bert):
            return run(**batch)

    # Each contender draws other dropout masks, and rounding sends some tokens to other experts.
    compared = 10 if family in ("llama", "mistral") else 0
    return _started(model if is_bert else model.bfloat16(), loss_of, ways, compared)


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
# Masks and routing leave most of the work out.
SPARSE_STEPS: dict[str, Callable[[bool], dict[str, Contender]]] = {
    "Hugging Face's Llama, 4 layers of 1B's, 4 x 4,096 tokens with padding": partial(
        hugging_face, "llama", (4, 4096), is_padded=True, num_hidden_layers=4, **_LLAMA_1B
    ),
    "Hugging Face's Mistral, 2 layers of 7B's, 16,384 tokens in a window of 4,096": partial(
        hugging_face, "mistral", (1, 16384), is_padded=True, num_hidden_layers=2
    ),
    "Hugging Face's Qwen3-MoE, 2 layers of 30B-A3B's, 2 x 4,096 tokens": partial(
        hugging_face, "qwen3_moe", (2, 4096), num_hidden_layers=2, head_dim=128, vocab_size=32000
    ),
}


def report(title: str, contenders: Mapping[str, Contender]) -> None:
    """Prints each contender's time and peak. They take turns, since the card's clock falls as it warms."""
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
            f"    {name:<28}{taken * 1e3:9.2f} ms, {ratio:.2f} times ours, peak {peak / 2**30:.1f} GiB, "
            f"first step {first:.0f} s",
            flush=True,
        )
        model.zero_grad()

"""What `adapt` refuses: settings that conflict with a plan, and libraries that lack what it relies on."""

import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ...errors import ShardingError, UnsupportedError
from .batch_ranks import BatchRanks

TESTED = {"transformers": "5.27", "accelerate": "1.16"}

_THE_PLAN = "the plan says how to shard"
_SETTINGS = {
    "fsdp": _THE_PLAN,
    "deepspeed": _THE_PLAN,
    "parallelism_config": _THE_PLAN,
    "torch_compile": "the model is compiled already",
    "use_liger_kernel": "its kernels cannot read sharded weights",
    "auto_find_batch_size": "one rank alone would shrink its batch",
    "use_vllm": "vLLM cannot read sharded weights",
    "use_transformers_continuous_batching": "it calls the model from a thread of its own",
    "use_transformers_paged": "it calls the model from a thread of its own",
}
# Their kernels read a tensor's memory, or they step inside backward.
_NATIVE_OPTIMIZERS = re.compile("bit|bnb|paged|apex|lion|ademamix|lomo|layerwise")

# The methods that are overridden, each with its first parameters. The class must still call them itself.
TRAINER_METHODS = {
    "training_step": ("model", "inputs", "num_items_in_batch"),
    "compute_loss": ("model", "inputs"),
    "prediction_step": ("model", "inputs"),
    "get_batch_samples": ("epoch_iterator",),
    "_get_num_items_in_batch": ("batch_samples", "device"),
    "_track_num_input_tokens": ("inputs",),
    "floating_point_ops": ("inputs",),
    "_maybe_log_save_evaluate": (),
    "store_flos": (),
    "get_tp_size": (),
    "get_total_train_batch_size": ("args",),
    "_get_train_sampler": (),
    "_get_eval_sampler": (),
    "get_eval_dataloader": (),
    "get_test_dataloader": (),
    "get_resumed_dataloader": ("dataloader",),
    "create_accelerator_and_postprocess": (),
    "save_model": (),
    "_save": (),
    "_save_checkpoint": (),
    "_save_optimizer_and_scheduler": ("output_dir",),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "_load_from_checkpoint": ("resume_from_checkpoint", "model"),
    "_load_best_model": (),
    "_load_rng_state": ("checkpoint",),
}
TRAINER_NAMES = ("average_tokens_across_devices", "gather_function", "_train_batch_size", "no_sync")
ACCELERATOR_METHODS = {
    "prepare_model": ("model", "device_placement", "evaluation_mode"),
    "prepare_optimizer": ("optimizer", "device_placement"),
    "prepare_scheduler": ("scheduler",),
    "prepare_data_loader": ("data_loader", "device_placement", "slice_fn_for_dispatch"),
    "no_sync": ("model",),
    "get_state_dict": ("model",),
}
PREPARED = ("_models", "_schedulers", "_dataloaders")
ACCELERATOR_NAMES = (*PREPARED, "_optimizers", "_is_accelerate_prepared", "_original_forward")
ACCELERATOR_NAMES += ("_save_model_state_pre_hook", "_load_model_state_pre_hook", "flag_tensor")


def _names_in(code: CodeType) -> Iterator[object]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else [constant]


def require_supported(kind: type, methods: Mapping[str, tuple[str, ...]], names: tuple[str, ...]) -> None:
    """Refuse a release of a library in which an override would be skipped, or get other arguments."""
    functions = [inspect.unwrap(x) for _, x in inspect.getmembers(kind, inspect.isfunction)]
    used = {name for function in functions for name in _names_in(function.__code__)}
    lacking = [name for name in (*methods, *names) if name not in used]
    for name, expected in methods.items():
        found = tuple(inspect.signature(getattr(kind, name)).parameters) if hasattr(kind, name) else None
        if found is None or found[1 : len(expected) + 1] != expected:
            lacking.append(f"{name}({', '.join(expected)})")
    if lacking:
        library = kind.__module__.partition(".")[0]
        raise UnsupportedError(
            f"adapt relies on {lacking[0]} in {kind.__name__}, which {library} "
            f"{sys.modules[library].__version__} does not have or use.\n"
            f'  Run pip install "{library}=={TESTED[library]}.*", or update Shardwright.'
        )


def _refuse(setting: str, reason: str, remedy: str = "Leave it out") -> None:
    raise ShardingError(f"adapt cannot be used with {setting}: {reason}.\n  {remedy}.")


def require_plain_arguments(args: Any) -> None:
    for name, reason in _SETTINGS.items():
        if getattr(args, name, None):
            _refuse(f"{name}=", reason)
    if _NATIVE_OPTIMIZERS.search(optimizer := getattr(args.optim, "value", args.optim)):
        _refuse(f"optim={optimizer!r}", "it cannot step sharded weights", 'Use "adamw_torch_fused"')
    if args.train_sampling_strategy == "batch_rebalance":
        _refuse('train_sampling_strategy="batch_rebalance"', "it deals the batches out itself")
    if args.n_gpu > 1:
        _refuse("several GPUs in one process", "each rank has one", "Start the script with torchrun")


def require_plain_optimizer(optimizer: object) -> None:
    kind = type(optimizer)
    if kind.__module__.partition(".")[0] in ("bitsandbytes", "apex", "deepspeed", "lomo_optim", "torchao"):
        _refuse(kind.__name__, "it cannot step sharded weights", "Use one of torch.optim")


def require_plain_accelerator(accelerator: Any, mesh: DeviceMesh) -> None:
    state, again = accelerator.state, "Leave it out of the arguments and of accelerate's config file"
    for plugin in ("fsdp_plugin", "deepspeed_plugin", "megatron_lm_plugin", "parallelism_config"):
        if getattr(state, plugin, None):
            _refuse(plugin, _THE_PLAN, again)
    if state.dynamo_plugin.backend != "NO":
        _refuse("dynamo_backend", _SETTINGS["torch_compile"], again)
    if state.mixed_precision == "fp8":
        _refuse('mixed_precision="fp8"', "it replaces the model's layers", "Pass float8=True to adapt")
    if mesh.size() != dist.get_world_size():
        _refuse(f"a mesh of {mesh.size()} of the {dist.get_world_size()} ranks", "all train", "Include all")
    if state.num_processes != mesh.size() or accelerator.device.type != mesh.device_type:
        raise ShardingError(
            f"the mesh has {mesh.size()} ranks on {mesh.device_type}, and Accelerate has "
            f"{state.num_processes} on {accelerator.device.type}.\n"
            "  For ranks on CPUs, pass use_cpu=True to the trainer's arguments, or cpu=True to Accelerator."
        )


def generation_batch_size(trainer: Any, ranks: BatchRanks) -> int | None:
    """How many completions a trainer that generates groups of them makes at once. It counted all ranks."""
    args = trainer.args
    if ranks.peer_count == 1 or not getattr(args, "steps_per_generation", None):
        return None
    size = args.per_device_train_batch_size * ranks.count * args.steps_per_generation
    needed = [("train", size, args.num_generations)]
    if trainer.eval_dataset is not None:
        group = getattr(args, "num_generations_eval", None) or args.num_generations
        needed.append(("eval", args.per_device_eval_batch_size * ranks.count, group))
    for mode, completions, group in needed:
        if completions % group:
            raise ShardingError(
                f"{ranks.peer_count} ranks share each batch, which leaves {completions} completions at once, "
                f"and they come in groups of {group}.\n  Raise per_device_{mode}_batch_size."
            )
    return size

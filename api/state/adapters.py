"""The conventions of `peft`, for filling and exporting a model that it has wrapped."""

import shutil
from pathlib import Path
from typing import Any

import torch

from ...errors import ShardwrightError
from ...runtime.comm.rank_group import RankGroup
from ...runtime.tensors.dtensors import whole_of
from .staging import staged


def is_wrapper(module: object) -> bool:
    return hasattr(module, "peft_config") and hasattr(module, "get_base_model")


def base_of(module: Any) -> Any:
    return module.get_base_model() if is_wrapper(module) else module


def name_in_base(module: Any, name: str) -> str | None:
    """What a tensor was called before the model was wrapped, or None if an adapter added it."""
    parts = name.removeprefix("base_model.model.").split(".")
    if "modules_to_save" in parts[:-2]:
        del parts[parts.index("modules_to_save") : parts.index("modules_to_save") + 2]
    if not set(parts).isdisjoint(module.peft_config):
        return None
    return ".".join(part for part in parts if part not in ("base_layer", "original_module"))


def initialize(module: Any) -> None:
    """Initialize the adapters as `peft` does. The layers' own initializers would give them an effect."""
    for name, config in module.peft_config.items():
        how = getattr(config, "init_lora_weights", None)
        if how not in (True, False, "gaussian"):
            raise ShardwrightError(
                f"the adapter {name!r} cannot be initialized from the meta device.\n"
                "  Use LoRA with init_lora_weights=True, or wrap a model that has its weights."
            )
        for layer in module.modules():
            if hasattr(type(layer), "reset_lora_parameters"):
                layer.reset_lora_parameters(name, how)


def saved_parameters(module: Any) -> list[torch.nn.Parameter]:
    """Those that `peft` may write: the adapters', and the embeddings."""
    ends = [getattr(module, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")]
    own = [p for name, p in module.named_parameters() if p.requires_grad or not name_in_base(module, name)]
    return own + [parameter for end in ends if end is not None for parameter in end.parameters()]


def export(module: Any, folder: Path, group: RankGroup, dtype: torch.dtype | None) -> None:
    """Write the adapters through `peft`, which knows their format and picks them from a state by name."""
    state = {
        name: whole_of(tensor).to("cpu", dtype if tensor.is_floating_point() else None)
        for name, tensor in module.state_dict(keep_vars=True).items()
        if isinstance(tensor, torch.Tensor)
        if tensor.requires_grad or not set(name.split(".")).isdisjoint(module.peft_config)
    }
    what = f"export to {folder}"
    with staged(folder, group, what) as unfinished, group.sharing_io_errors(what):
        if not group.rank:
            # `peft` updates a model card that it finds.
            if (folder / "README.md").is_file():
                shutil.copy(folder / "README.md", unfinished)
            module.save_pretrained(str(unfinished), state_dict=state, save_embedding_layers=False)

"""Builds the model that a command line names, on the meta device, with inputs for it."""

import importlib
import inspect
import os
import runpy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import patches
from ..errors import ShardwrightError
from ..sharding.dtypes import DTYPES
from ..sharding.syntax import parse_type

DEFAULT_LENGTH = 2048
_OWN_INPUTS = "Pass them with --input, or write a factory that returns (model, example_inputs)."


class Subject(NamedTuple):
    module: Any
    inputs: Any
    has_loss: bool


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def _from_factory(name: str) -> tuple[Any, Any]:
    place, _, attribute = name.rpartition(":")
    # As `python -m` and `python script.py` do.
    patches.prepend_import_path(
        os.path.dirname(os.path.abspath(place)) if place.endswith(".py") else os.getcwd()
    )
    try:
        found = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    except (ImportError, OSError, ValueError) as error:
        raise ShardwrightError(
            f"cannot import {place!r}: {_first_line(error)}.\n"
            "  Write package.module:factory or file.py:factory."
        ) from None
    if not callable(factory := found.get(attribute)):
        raise ShardwrightError(f"{place!r} has no function {attribute!r}.\n  Name one that builds the model.")
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise ShardwrightError(
            f"cannot call {name}: {error}.\n  Name a function with no arguments."
        ) from None
    with torch.device("meta"):
        made = factory()
    module, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not callable(module):
        raise ShardwrightError(
            f"{name} returned a {type(module).__name__}.\n  Return a model, or (model, example_inputs)."
        )
    return module, inputs


def _from_config(name: str) -> nn.Module:
    """A Hugging Face model from its config. No weights are fetched, and no code from the hub runs."""
    try:
        import transformers
    except ImportError:
        raise ShardwrightError(f"{name!r} needs transformers.\n  Run pip install transformers.") from None
    transformers.logging.set_verbosity_error()
    try:
        if name.endswith(".json") and not os.path.exists(name):
            raise OSError("there is no such file")
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind: Any = getattr(transformers, (config.architectures or ["?"])[0], None)
        with torch.device("meta"):
            model = kind(config) if kind else transformers.AutoModelForCausalLM.from_config(config)
    except Exception as error:  # It has many kinds of its own for a config that it cannot use.
        raise ShardwrightError(
            f"cannot build a model from {name!r}: {_first_line(error)}.\n"
            "  Pass a name on the Hugging Face hub, a folder or config.json, or module:factory."
        ) from None
    return model.to(config.dtype or torch.float32).train()


def _usual_inputs(model: Any, rows: int, length: int | None) -> dict[str, torch.Tensor]:
    """A batch for a Hugging Face model that reads text or images, with labels if it takes them."""
    main, config = getattr(model, "main_input_name", None), getattr(model, "config", None)
    size = getattr(config, "image_size", 224)
    if main == "input_ids":
        length = length or min(
            DEFAULT_LENGTH, getattr(config, "max_position_embeddings", None) or DEFAULT_LENGTH
        )
        first = torch.zeros(rows, length, dtype=torch.long, device="meta")
    elif main == "pixel_values":
        shape = (rows, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
        first = torch.zeros(shape, dtype=model.dtype, device="meta")
    else:
        raise ShardwrightError(f"the inputs of {type(model).__name__} are not known.\n  {_OWN_INPUTS}")
    inputs = {main: first}
    if "labels" in inspect.signature(model.forward).parameters:
        is_per_row = main == "pixel_values" or type(model).__name__.endswith("ForSequenceClassification")
        inputs["labels"] = torch.zeros(first.shape[: 1 if is_per_row else 2], dtype=torch.long, device="meta")
    return inputs


def _written_inputs(texts: Sequence[str]) -> tuple[torch.Tensor, ...] | dict[str, torch.Tensor]:
    names, tensors = [], []
    for text in texts:
        name, _, written = text.rpartition("=")
        try:
            tensor = parse_type(written)
            dtype = getattr(torch, DTYPES[tensor.dtype].torch_name)
            tensors.append(torch.zeros([int(str(size)) for size in tensor.shape], dtype=dtype, device="meta"))
        except (ShardwrightError, ValueError, RuntimeError, TypeError):
            raise ShardwrightError(
                f"cannot read the input {text!r}.\n  Write, for example, 'x=f32[8, 16]'."
            ) from None
        names.append(name.strip())
    if any(names) and not all(names):
        raise ShardwrightError("some inputs have names and others do not.\n  Name all of them, or none.")
    return dict(zip(names, tensors)) if any(names) else tuple(tensors)


def load_subject(
    name: str, inputs: Sequence[str], rows: int, length: int | None, dtype: str | None
) -> Subject:
    is_factory = ":" in name and not os.path.exists(name)
    module, examples = _from_factory(name) if is_factory else (_from_config(name), None)
    if dtype is not None and isinstance(module, nn.Module):
        module.to(getattr(torch, dtype))
    if inputs or examples is None:
        examples = _written_inputs(inputs) if inputs else _usual_inputs(module, rows, length)
    return Subject(module, examples, isinstance(examples, dict) and "labels" in examples)

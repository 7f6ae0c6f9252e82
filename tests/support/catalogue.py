"""The architectures of the installed transformers, each as a tiny model with batches that it trains on."""

import contextlib
import copy
import inspect
import re
from functools import partial
from unittest import mock

import numpy
import torch
import transformers as hf
from reference import loss_of
from shrinking import FIRST_SPECIAL, shrunk_config
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.auto import modeling_auto

KINDS = CAUSAL, VISION_LANGUAGE, OTHER = "causal", "vision-language", "other"
ROWS, LENGTH = 2, 12
MAX_PARAMETERS = 30_000_000

# A model type is built for the first of these tasks that it has.
_TASKS = {
    "FOR_IMAGE_TEXT_TO_TEXT_": VISION_LANGUAGE,
    "FOR_SPEECH_SEQ_2_SEQ_": OTHER,
    "FOR_SEQ_TO_SEQ_CAUSAL_LM_": OTHER,
    "FOR_MASKED_LM_": OTHER,
    "FOR_CAUSAL_LM_": CAUSAL,
    "FOR_CTC_": OTHER,
    "FOR_AUDIO_CLASSIFICATION_": OTHER,
    "FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_": OTHER,
    "FOR_IMAGE_CLASSIFICATION_": OTHER,
    "FOR_SEMANTIC_SEGMENTATION_": OTHER,
    "FOR_DEPTH_ESTIMATION_": OTHER,
    "FOR_OBJECT_DETECTION_": OTHER,
    "": OTHER,
}


def _architectures():
    found = {}
    for task, kind in _TASKS.items():
        for model_type, names in getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES").items():
            found.setdefault(model_type, (kind, task, names if isinstance(names, str) else names[0]))
    return dict(sorted(found.items()))


# By model type: its kind, its task and the name of its class.
ARCHITECTURES = _architectures()


class NotShrunkError(Exception):
    """No tiny model of this type trains in eager, on any batch that this file can make."""


def seed_all(seed):
    torch.manual_seed(seed)
    numpy.random.seed(seed)


def loss(output):
    return output.loss.mean() if getattr(output, "loss", None) is not None else loss_of(output)


@mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)
def build(model_type):
    """A tiny model in training mode, and a function from a seed to a batch for it."""
    errors = []
    for narrow in (True, False):
        try:
            model = _model(model_type, narrow)
            make_batch = _batch_maker(model, *ARCHITECTURES[model_type][:2])
            _require_no_noise(model, make_batch(0))
            return _well_conditioned(model, make_batch)
        except Exception as error:
            errors.append(error)
    raise NotShrunkError(f"{type(errors[0]).__name__}: {errors[0]}") from errors[0]


class _OtherNoise(TorchDispatchMode):
    """Draws tensors from a stream of their own, as a compiled step does. Single numbers are as usual."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags and torch.is_tensor(result) and result.numel() > 1:
            with torch.random.fork_rng(devices=[]):
                return func(*args, **kwargs or {})
        return result


def _require_no_noise(model, batch):
    losses = []
    for mode in (contextlib.nullcontext(), _OtherNoise()):
        seed_all(0)
        with mode:
            output = copy.deepcopy(model)(**copy.deepcopy(batch))
        losses.append(loss(output))
    if not torch.allclose(*losses):
        raise ValueError("its loss depends on random tensors, so eager is no reference")


def _well_conditioned(model, make_batch):
    """In double precision if it has batch norms, which amplify rounding layer by layer on so few rows."""

    def make_double(seed):
        return {key: x.double() if x.is_floating_point() else x for key, x in make_batch(seed).items()}

    if any("BatchNorm" in type(module).__name__ for module in model.modules()):
        with contextlib.suppress(RuntimeError):
            _train(double := copy.deepcopy(model).double(), make_double(0))
            return double, make_double
    return model, make_batch


def _model(model_type, narrow):
    config, model_class = shrunk_config(model_type, narrow), getattr(hf, ARCHITECTURES[model_type][2])
    with torch.device("meta"):
        sizes = {name: p.numel() for name, p in model_class._from_config(config).named_parameters()}
    if sum(sizes.values()) > MAX_PARAMETERS:
        raise MemoryError(f"{sum(sizes.values())} parameters, the most in {max(sizes, key=sizes.get)}")
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.float32).train()
    # A compiled step draws other masks than eager.
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout | torch.nn.Dropout1d | torch.nn.Dropout2d):
            module.p = 0.0
    # Initial ones and zeros would hide a misplaced shard.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model


def _batch_maker(model, kind, task):
    """The first way to make batches on which the model trains. How many tokens an image takes is tried."""
    errors = []
    for media in _media_forms(model, kind):
        for placeholders in (4, 16, 1, 17, *range(2, 66)):
            make_batch = partial(_batch, model.config, _accepted(model), task, media, placeholders)
            try:
                for seed in (0, 3):
                    _train(model, make_batch(seed))
                return make_batch
            except Exception as error:
                if placeholders == 4:
                    errors.append(error)
                if not re.search(r"tokens|placeholder|masked_scatter|shape mismatch", str(error)):
                    errors.insert(0, error) if placeholders != 4 else None
                    break
    raise errors[0]


def _train(model, batch):
    seed_all(0)
    model = copy.deepcopy(model)
    loss(model(**batch)).backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    if not all(gradient.isfinite().all() for gradient in gradients):
        raise ArithmeticError("eager's gradients are not finite")


def _accepted(model):
    return set(inspect.signature(model.forward).parameters)


def _setting(config, *names, default=None):
    """The first of `names` that the config has, or one of its parts for images or sound."""
    parts = [key for key in config.sub_configs if not key.startswith("text")]
    parts.sort(key=lambda key: not key.startswith("vision"))
    for name in names:
        for part in (config, *(getattr(config, key, None) for key in parts)):
            if (value := getattr(part, name, None)) is not None:
                return value[-1] if isinstance(value, list | tuple) else value
    return default


def _batch(config, accepted, task, media, placeholders, seed):
    torch.manual_seed(seed)
    batch = media(config, seed)
    if "input_ids" in accepted:
        names = ("audio_token_id",) if "input_features" in batch else ("image_token_id", "image_token_index")
        batch = _text(_setting(config, *names) if batch else None, placeholders, seed) | batch
        corners = torch.randint(50, (*batch["input_ids"].shape, 2))
        batch["bbox"] = torch.cat([corners, corners + 9], -1)
        batch["qformer_input_ids"] = torch.randint(5, FIRST_SPECIAL, (ROWS, 4))
    if config.is_encoder_decoder or "SEQ" in task:
        batch["decoder_input_ids"] = torch.randint(5, FIRST_SPECIAL, (ROWS, LENGTH - 4))
    if "IMAGE_CLASSIFICATION" in task or "AUDIO_CLASSIFICATION" in task:
        batch["labels"] = torch.randint(2, (ROWS,))
    elif "CTC" in task:
        batch["labels"] = torch.randint(5, 30, (ROWS, 3)).masked_fill(~_padding(3, seed, 2), -100)
    elif not re.search("LM|TEXT|SEQ", task):
        batch.pop("labels", None)
    elif "decoder_input_ids" in batch and "decoder_input_ids" in accepted:
        batch["labels"] = batch["decoder_input_ids"].roll(-1, 1)
    return {key: value for key, value in batch.items() if key in accepted}


def _padding(length, seed, most=4):
    """A mask whose rows are padded by amounts that differ with the seed."""
    return torch.arange(length) < length - (torch.arange(ROWS)[:, None] * (1 + seed) + seed // 2) % most


def _text(placeholder, count, seed):
    ids = torch.randint(5, FIRST_SPECIAL, (ROWS, LENGTH + (count if placeholder is not None else 0)))
    is_media = torch.zeros_like(ids, dtype=torch.bool)
    if placeholder is not None:
        is_media[:, 1 + seed % 2 :][:, :count] = True
        ids[is_media] = placeholder
    mask = _padding(ids.shape[1], seed)
    batch = {
        "input_ids": ids,
        "attention_mask": mask.long(),
        "labels": ids.masked_fill(~mask | is_media, -100),
    }
    if placeholder is not None:
        batch |= {"mm_token_type_ids": is_media.long(), "token_type_ids": is_media.long()}
    return batch


def _media_forms(model, kind):
    accepted = _accepted(model)
    if kind == CAUSAL:
        return [_nothing]
    if "grid_thw" in accepted and "hidden_states" in accepted:
        return [partial(_patch_rows, name="hidden_states")]
    if "pixel_values_videos" in accepted and "pixel_values" not in accepted:
        return [
            partial(
                _images, frames=_setting(model.config, "num_frames", default=2), name="pixel_values_videos"
            )
        ]
    if "pixel_values" in accepted:
        if "aspect_ratio_ids" in accepted:
            return [_tiles]
        if accepted & {"image_grid_thw", "grid_thw"}:
            return [_patch_rows, partial(_patch_rows, flat=False)]
        if accepted & {"spatial_shapes", "image_position_ids", "pixel_position_ids"}:
            return [_padded_patches]
        frames = _setting(model.config, "num_frames", default=1)
        sized = [partial(_images, frames=count, with_sizes=True) for count in (None, 1, 2)]
        return [_images, partial(_images, frames=frames), partial(_images, frames=2), *sized]
    if "input_features" in accepted:
        return [
            partial(_spectra, time_last=last, masked=masked)
            for masked in (True, False)
            for last in (True, False)
        ]
    if "input_values" in accepted:
        return [_waves, partial(_waves, channels=(1,))]
    if "past_values" in accepted:
        return [_series]
    return [_nothing]


def _nothing(config, seed):
    return {}


def _images(config, seed, frames=None, with_sizes=False, name="pixel_values"):
    size = _setting(config, "image_size", default=64)
    shape = ROWS, *([frames] if frames else []), _setting(config, "num_channels", default=3), size, size
    return {name: torch.randn(shape)} | (
        {"image_sizes": torch.tensor([[size, size]] * ROWS)} if with_sizes else {}
    )


def _tiles(config, seed):
    tiles = _setting(config, "max_num_tiles")
    return {
        "pixel_values": _images(config, seed, tiles)["pixel_values"][:, None],
        "aspect_ratio_ids": torch.ones(ROWS, 1, dtype=torch.long),
        "aspect_ratio_mask": torch.ones(ROWS, 1, tiles, dtype=torch.long),
    }


def _patch_rows(config, seed, flat=True, name="pixel_values"):
    """Images of any size, as the rows of one matrix. Their proportions differ with the seed."""
    patch = _setting(config, "patch_size")
    grid = torch.tensor([[1, 4, 4], [1, 2, 8] if seed % 2 else [1, 8, 2]])
    frames = _setting(config, "temporal_patch_size", "patch_temporal", default=1)
    pixels = torch.randn(32, 3 * frames * patch * patch) if flat else torch.randn(32, 3, patch, patch)
    merged = torch.full((ROWS,), 2)
    return {
        name: pixels,
        "image_grid_thw": grid,
        "grid_thw": grid,
        "image_merge_sizes": merged,
        "merge_sizes": merged,
    }


def _padded_patches(config, seed):
    patch = _setting(config, "model_patch_size", "patch_size")
    side = 6 if _setting(config, "pooling_kernel_size") == 3 else 4
    positions = torch.cartesian_prod(torch.arange(side), torch.arange(side)).repeat(ROWS, 1, 1)
    return {
        "pixel_values": torch.rand(ROWS, side * side, 3 * patch * patch),
        "pixel_attention_mask": torch.ones(ROWS, side * side, dtype=torch.long),
        "spatial_shapes": torch.tensor([[side, side]] * ROWS),
        "image_position_ids": positions,
        "pixel_position_ids": positions,
    }


def _spectra(config, seed, time_last, masked):
    names = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim")
    bins, mask = _setting(config, *names, "feature_size", default=80), _padding(64, seed).long()
    features = torch.randn(ROWS, bins, 64) if time_last else torch.randn(ROWS, 64, bins)
    has_text = _setting(config, "audio_token_id") is not None
    # Beside text the padding is the text's, so that each sound takes as many tokens.
    masks = dict.fromkeys(["feature_attention_mask", "input_features_mask"], mask | has_text)
    masks |= {} if has_text else {"attention_mask": mask}
    return {"input_features": features} | (masks if masked else {})


def _waves(config, seed, channels=()):
    mask = _padding(8, seed, 3).repeat_interleave(500, 1).long()
    return {"input_values": torch.randn(ROWS, *channels, 4000), "attention_mask": mask}


def _series(config, seed):
    shape = ROWS, _setting(config, "context_length"), _setting(config, "num_input_channels", default=1)
    return {"past_values": torch.randn(shape)}

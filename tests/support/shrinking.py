"""Shrinks a config of transformers' catalogue to a model that trains in milliseconds, by its keys' names."""

import re

import transformers as hf

WIDTH, HEADS, HEAD_WIDTH, VOCABULARY, PATCH = 64, 4, 16, 160, 4
# Ids from here up are left to the special tokens.
FIRST_SPECIAL = 96

_DEPTH = r"(\w+_)?(num_|n_)(\w+_)?(layers?|blocks)|(\w+_)?(decoder|encoder)_layers|(resampler_)?depth|layers"
_NOT_DEPTH = r".*(feat_extract|kv_shared|dense|nextn|mtp|window|topk|sparse|residual).*"
_RANDOM = r".*(drop(out|_path|_rate|_connect)|pdrop|jitter|stochastic_depth).*"
_TOKEN = r".*(token|_start|_end|pad|bos|eos|unk|mask)_(id|ids|index)"

# The first pattern that matches a key gives the most that its value may be.
_WIDTHS = [
    (r".*(key_value_heads|kv_heads?|head_kv|linear_num_key_heads)", HEADS // 2),
    (r"(?!.*(codebook|medusa)).*(_heads|n_head|attention_head)|heads", HEADS),
    (r".*qk_(rope|nope)_head_dim", HEAD_WIDTH // 2),
    (r".*(head_dim|head_size|dim_head|d_head|d_kv|kv_channels)", HEAD_WIDTH),
    (r"rotary_dim", HEAD_WIDTH // 2),
    (r".*(lora_rank|lowrank|_rank|d_state|state_size)", 16),
    (
        r".*(intermediate_(size|dim)|ffn?_(dim|hidden_size)|d_ff|dff|mlp_dim|_inner|feed_?forward).*",
        2 * WIDTH,
    ),
    (
        r".*(hidden_(size|dim)|d_model|embed|emb_dim|n_embd|projection_(dim|size)|proj_size|lru_width).*",
        WIDTH,
    ),
    (r"dim|width|.*(output|out|proj|projector|vit|latent|codevector|_in|expert)_(dims?|size)", WIDTH),
]
_NOT_WIDTH = r".*(position|max_|num_.*embed|_pos_|pos_emb|_token|groups|layers|ratio|padding).*"
_COUNTS = [
    (r".*(experts_per_tok(en)?|moe_k|top_?k_experts|moe_top_?k|selected_experts|expert_top_k)", 2),
    (r".*(n_group|topk_group|n_groups|expert_group|shared_experts)", 1),
    (r"mm_tokens_per_image|index_kpool", 4),
    (r"base_channels|encoder_hidden_size|decoder_hidden_size|num_filters", WIDTH),
    (r".*(num|n)_(\w+_)?experts|zero_expert_num", 4),
    (r".*(first_k_dense_replace|num_dense_layers|max_window_layers|moe_layer_start_index)", 1),
    (r".*(kv_shared_layers|nextn_predict_layers|mtp_layers)", 0),
    (r".*(sliding_window(_size)?|attention_chunk_size|local_attention|index_topk|attention_window)", 8),
    (r"(mamba_)?chunk_size", 8),
    (r".*(max_position_embeddings|n_positions|max_seq_len|max_target_positions|n_ctx)", 256),
    (r"max_source_positions", 32),
    (r"num_conv_pos_embeddings|num_queries|num_denoising", 8),
    (r"num_conv_pos_embedding_groups|num_query_tokens|resampler_n_latents|latent_query_num", 4),
    (r"hc_sinkhorn_iters|num_codebooks|mask_time_length", 2),
    (r"ngram_vocab_size_base|codebook_size", 64),
    (r"(?!.*(type|divisible)).*vocab_size.*", VOCABULARY),
]

# What the names do not tell, by model type. It applies to nested configs too.
_TWO_TYPES = ["linear_attention", "full_attention"]
_INDEXER = {"n_heads": HEADS, "kv_heads": 1, "head_dim": HEAD_WIDTH, "budget": 8, "compress_ratio": 2}
CORRECTIONS = {
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "use_cache": False},
    "chameleon": {"vocabulary_map": {"<image>": 100, "IMGIMGAZ": 101}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3},
    "donut-swin": {"window_size": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "dpt": {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3]},
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH},
    "granitemoehybrid": {"layer_types": _TWO_TYPES},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "levit": {"image_size": 192},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH, "projector_input_dim": WIDTH},
    "mamba2": {"num_heads": 2 * HEADS},
    "mllama_vision_model": {"vision_output_dim": 2 * WIDTH},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {f"indexer_{name}": value for name, value in _INDEXER.items()},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [16, 48], "axial_pos_shape": [3, 4], "hash_seed": 0},
    "swin": {"window_size": 2},
    "vjepa2": {"frames_per_clip": 2, "crop_size": 32},
    "xlstm": {"qk_dim_factor": 1.0, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
    | {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * HEAD_WIDTH},
    "zamba2": {"mamba_headdim": 2 * HEAD_WIDTH, "attention_hidden_size": 2 * WIDTH}
    | {"attention_head_dim": 2 * HEAD_WIDTH},
}
# What a config leaves open, although its model needs it.
_UNSET = {"num_experts_per_tok": 2, "vocab_size": VOCABULARY, "prediction_length": 4, "pad_token_id": 0}
_UNSET |= dict.fromkeys(["image_token_index", "audio_token_id"], VOCABULARY - 1)


def shrunk_config(model_type, narrow=True):
    """A config with few layers and no dropout. Without `narrow`, its widths stay as they are."""
    config = hf.AutoConfig.for_model(model_type)
    return type(config).from_dict(_shrunk(config.to_dict(), narrow, {}))


def _is_count(value):
    return type(value) is int and value > 0


def _shrunk(original, narrow, special_ids):
    values = {}
    # Widths that double from stage to stage depend on each other in too many ways.
    narrow &= "depths" not in original
    for key, value in original.items():
        if isinstance(value, dict) and all(isinstance(name, str) for name in value):
            values[key] = _shrunk(value, narrow, special_ids)
        elif value is None and key in _UNSET:
            values[key] = _UNSET[key]
        elif re.fullmatch(_RANDOM, key) and isinstance(value, float):
            values[key] = 0.0
        elif re.fullmatch(_RANDOM, key) and isinstance(value, list | tuple):
            values[key] = [0.0] * len(value)
        elif re.fullmatch(r"pos_embed_(shift|jitter|rescale)", key):
            values[key] = None
        elif re.fullmatch(_TOKEN, key):
            values[key] = _token_id(value, special_ids)
        else:
            values[key] = _limited(key, value, narrow)
    _cut_layers(values)
    _cut_images(values)
    if narrow:
        _fit_heads(values, original)
        _fit_rotary_sections(values)
    return values | CORRECTIONS.get(original.get("model_type"), {})


def _token_id(value, special_ids):
    if isinstance(value, list):
        return [_token_id(item, special_ids) for item in value]
    if type(value) is not int or value < 5:
        return value
    return special_ids.setdefault(value, FIRST_SPECIAL + len(special_ids) % (VOCABULARY - FIRST_SPECIAL))


def _limited(key, value, narrow):
    if isinstance(value, list | tuple) and all(map(_is_count, value)):
        if re.fullmatch(r"depths|.*num_blocks|num_block_repeats|stage_numb_of_layers", key):
            # A second block is where windows are shifted.
            return [min(item, 1 if index else 2) for index, item in enumerate(value)]
        if narrow and re.fullmatch(r"conv_dim|tdnn_dim|(moe_)?intermediate_size", key):
            return [min(item, WIDTH) for item in value]
    rules = _COUNTS + _WIDTHS if narrow and not re.fullmatch(_NOT_WIDTH, key) else _COUNTS
    if _is_count(value):
        return next((min(value, most) for pattern, most in rules if re.fullmatch(pattern, key)), value)
    return value


def _names_layers(key, value):
    is_numbers = isinstance(value, list | tuple) and all(type(item) is int for item in value)
    return is_numbers and re.fullmatch(r"(?!.*token).*(_indexes|_indices|_idxs?|_layers|_ids)", key)


def _cut_layers(values):
    """Keep two layers, or one of each type, and renumber what refers to layers."""
    for key, depth in list(values.items()):
        if not (_is_count(depth) and depth > 2 and re.fullmatch(_DEPTH, key)) or re.fullmatch(
            _NOT_DEPTH, key
        ):
            continue
        if len(stages := values.get("out_indices") or ()) == 4:
            # A neck takes the outputs of four layers.
            values |= {key: 4, "out_indices": [*range(1, len(stages) + 1)]}
            continue
        lists = {k: v for k, v in values.items() if isinstance(v, list | tuple) and len(v) == depth}
        lists = {k: v for k, v in lists.items() if depth > 4 or re.search("layer|type", k)}
        types = [[str(v[index]) for k, v in lists.items() if "type" in k] for index in range(depth)]
        kept = [index for index in range(depth) if types.index(types[index]) == index][:4]
        kept = kept if len(kept) > 1 else [0, 1]
        values[key] = len(kept)
        if by_layer := values.get("per_layer_config"):
            values["per_layer_config"] = {
                kept.index(int(i)): x for i, x in by_layer.items() if int(i) in kept
            }
        for name, value in values.items():
            if name in lists:
                values[name] = [value[index] for index in kept]
            elif _names_layers(name, value):
                values[name] = sorted({min(item, len(kept) - 1) for item in value})
    for key in ("vision_feature_layer", "vision_feature_layers"):
        if isinstance(values.get(key), list | tuple):
            values[key] = [-1 - index % 2 for index in range(len(values[key]))]
    if "stage_names" in values:
        values["out_features"] = None
        del values["stage_names"]


def _cut_images(values):
    """Leave 4 x 4 patches of a few pixels, unless stages halve them again."""
    size, patch = values.get("image_size"), values.get("patch_size")
    if "image_grid_pinpoints" in values:
        values["image_grid_pinpoints"] = [[4 * PATCH, 4 * PATCH]]
    side = patch[-1] if isinstance(patch, list | tuple) else patch
    if _is_count(side) and "depths" not in values and side > PATCH:
        values["patch_size"] = PATCH if _is_count(patch) else [min(item, PATCH) for item in patch]
        if size is not None:
            values["image_size"] = 4 * PATCH if _is_count(size) else [4 * PATCH] * len(size)
    elif _is_count(size):
        values["image_size"] = min(size, 64)


def _fit_heads(values, original):
    """Restore the relations between widths that limiting each on its own has broken."""
    heads = values.get("num_attention_heads")
    if _is_count(heads) and heads < HEADS and _is_count(values.get("head_dim")):
        values["num_attention_heads"] = heads = HEADS
    for key in [key for key in values if key.endswith("num_key_value_heads")]:
        queries = key.replace("key_value", "attention")
        if queries in original and original[key] == original[queries]:
            values[key] = values[queries]
    if "head_dim" in values and original["head_dim"] == original.get("qk_rope_head_dim", 0):
        values["head_dim"] = values["qk_rope_head_dim"]
    elif values.get("head_dim", 0) is None and heads:
        values["head_dim"] = HEAD_WIDTH
    if _is_count(values.get("mamba_n_heads")):
        values["mamba_d_head"] = "auto" if original.get("mamba_d_head") == "auto" else 2 * WIDTH // HEADS


def _fit_rotary_sections(values):
    """Share a head's frequencies among time, height and width. Most models have this only as a default."""
    rope, model_type = values.get("rope_parameters"), values.get("model_type", "")
    if not isinstance(rope, dict) or "rope_type" not in rope or "vision" in model_type:
        return
    if "mrope_section" in rope or re.search("vl|omni|glm4v|glm_image|ocr", model_type):
        width = values.get("qk_rope_head_dim") or HEAD_WIDTH
        pairs = int(width * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs // 4, pairs // 4, pairs - 2 * (pairs // 4)]

"""Tiny Hugging Face models, unedited, each with a batch."""

import torch
import transformers as hf

_DECODER = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def text_batch(rows=4, length=12, vocabulary=96, seed=0):
    """Rows are padded by different amounts, and their padding is ignored in the loss."""
    ids = torch.randint(3, vocabulary, (rows, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(length) < length - torch.arange(rows)[:, None] % (length - 2)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def image_batch(rows=4, size=16):
    return {"pixel_values": torch.randn(rows, 3, size, size), "labels": torch.arange(rows) % 4}


def decoder(family, **changes):
    config = hf.AutoConfig.for_model(family, **_DECODER | _HEADS | {"pad_token_id": 0} | changes)
    return hf.AutoModelForCausalLM.from_config(config)


def llama(**changes):
    return decoder("llama", **changes)


def gpt2(**changes):
    sizes = {"vocab_size": 97, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64}
    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 1, "eos_token_id": 2}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes | quiet | changes))


def bert():
    quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return hf.BertForMaskedLM(
        hf.BertConfig(**_DECODER, num_attention_heads=4, max_position_embeddings=32, **quiet)
    )


def t5():
    sizes = {"vocab_size": 96, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0))


def vit():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return hf.ViTForImageClassification(hf.ViTConfig(**sizes, image_size=16, patch_size=4, num_labels=4))


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    return hf.ResNetForImageClassification(hf.ResNetConfig(**sizes, num_labels=4))


MODELS = {
    "llama": (llama, text_batch),
    "gpt2": (gpt2, text_batch),
    "qwen3": (lambda: decoder("qwen3", head_dim=16), text_batch),
    "bert": (bert, text_batch),
    "t5": (t5, text_batch),
    "vit": (vit, image_batch),
    "resnet": (resnet, lambda: image_batch(size=32)),
    "fused projections": (lambda: decoder("phi3", eos_token_id=2), text_batch),
    "interleaved qkv": (lambda: decoder("gpt_neox"), text_batch),
    "tied, one key head": (lambda: decoder("gemma", head_dim=16, num_key_value_heads=1), text_batch),
    "nine heads": (
        lambda: llama(hidden_size=72, num_attention_heads=9, num_key_value_heads=3, intermediate_size=288),
        text_batch,
    ),
    "nine fused heads": (lambda: gpt2(n_embd=72, n_head=9), text_batch),
    "sliding window": (lambda: decoder("mistral", sliding_window=4), text_batch),
    "alibi": (lambda: decoder("bloom"), text_batch),
    "layer drop": (lambda: decoder("opt", ffn_dim=128, word_embed_proj_dim=64, dropout=0.0), text_batch),
}


def build(name):
    """With noise on every parameter: initial ones and zeros would hide a misplaced shard."""
    torch.manual_seed(0)
    make_model, make_batch = MODELS[name]
    model = make_model().train()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model, make_batch()

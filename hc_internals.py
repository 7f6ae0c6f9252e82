"""Private torch API for higher-order ops, to be folded into `torch_internals`."""

from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_map_only", "tree_unflatten"]

# The functions that eager's higher-order ops give to `torch.compile`.
COND_WRAPPER, FLEX_WRAPPER = "_cond_op_wrapper", "_flex_attention_hop_wrapper"


def unfused_flex_attention(*operands: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    from torch._higher_order_ops.flex_attention import sdpa_dense

    return sdpa_dense(*operands)

"""The ops of the dialect. Each is declared once, with its rule beside it."""

from .attention import Attention, AttentionBackward
from .boundary import Average, Backward, Grad, Output, Yield
from .collectives import Collective, LayoutStep, Reshard, Shard, Wait
from .experts import ExpertMatmul, ExpertMatmulGrad, SortPairs, SumRows, TakeRows
from .factories import Constant, Iota
from .float8 import ScaledMatmul
from .linalg import GroupedMatmul, Matmul, Reduce
from .lookups import CheckLabels, CrossEntropyGrad, Embedding, EmbeddingBackward, Pick, SumExp
from .loops import LoopBegin, LoopEdge, LoopEnd
from .norms import LayerNorm, LayerNormBackward, Softmax, SoftmaxBackward
from .opaque import Opaque
from .pointwise import Cast, Pointwise, Random
from .stages import AssumedGradient, JoinMicrobatches, Receive, Send, Task
from .tokens import ExpertsGradient, PackTokens, ReadRoute, TokenCollective
from .values import BindSize, Check
from .views import Broadcast, Concat, Pad, Reshape, Slice, Split, Transpose

__all__ = [
    "AssumedGradient",
    "Attention",
    "AttentionBackward",
    "Average",
    "Backward",
    "BindSize",
    "Broadcast",
    "Cast",
    "Check",
    "CheckLabels",
    "Collective",
    "Concat",
    "Constant",
    "CrossEntropyGrad",
    "Embedding",
    "EmbeddingBackward",
    "ExpertMatmul",
    "ExpertMatmulGrad",
    "ExpertsGradient",
    "Grad",
    "GroupedMatmul",
    "Iota",
    "JoinMicrobatches",
    "LayerNorm",
    "LayerNormBackward",
    "LayoutStep",
    "LoopBegin",
    "LoopEdge",
    "LoopEnd",
    "Matmul",
    "Opaque",
    "Output",
    "PackTokens",
    "Pad",
    "Pick",
    "Pointwise",
    "Random",
    "ReadRoute",
    "Receive",
    "Reduce",
    "Reshape",
    "Reshard",
    "ScaledMatmul",
    "Send",
    "Shard",
    "Slice",
    "Softmax",
    "SoftmaxBackward",
    "SortPairs",
    "Split",
    "SumExp",
    "SumRows",
    "TakeRows",
    "Task",
    "TokenCollective",
    "Transpose",
    "Wait",
    "Yield",
]

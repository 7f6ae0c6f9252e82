"""Each vendor's attention kernel behind one interface, with what that kernel needs of its operands."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

aten: Any = torch.ops.aten


class AttentionInputs(NamedTuple):
    """One attention's operands. `k` and `v` may have fewer heads than `q`. `mask` adds to the scores."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    scale: float
    causal: bool
    dropout: float

    def with_all_heads(self) -> "AttentionInputs":
        copies = self.q.shape[1] // self.k.shape[1]
        if copies == 1:
            return self
        return self._replace(k=self.k.repeat_interleave(copies, 1), v=self.v.repeat_interleave(copies, 1))

    def shared(self, gradient: Tensor) -> Tensor:
        """The gradient of `k` or `v`, from that of its repeated form in `with_all_heads`."""
        groups = self.k.shape[1]
        return gradient if gradient.shape[1] == groups else gradient.unflatten(1, (groups, -1)).sum(2)


class AttentionResult(NamedTuple):
    """What forward returns. `state` lets backward draw the dropout mask again, if there is dropout."""

    output: Tensor
    log_sum_exp: Tensor
    state: Sequence[Tensor] = ()


class Vendor:
    """An attention kernel.

    `backward` gives the gradients of `q, k, v`, and that of the scores if it is asked to and can.
    """

    def forward(self, p: AttentionInputs) -> AttentionResult:
        raise NotImplementedError

    def backward(
        self, p: AttentionInputs, grad: Tensor, done: AttentionResult, of_scores: bool
    ) -> Sequence[Tensor]:
        raise NotImplementedError


def _unused_state(like: Tensor) -> list[Tensor]:
    return [like.new_empty((), dtype=torch.int64)] * 2


def _aligned_mask(p: AttentionInputs) -> Tensor | None:
    """The mask for all heads, with each row starting on a multiple of 16 elements."""
    if p.mask is None:
        return None
    mask, keys = p.mask, p.k.shape[2]
    mask = mask.expand(*mask.shape[:3], keys)
    if mask.stride(3) != 1 or mask.storage_offset() % 16 or any(step % 16 for step in mask.stride()[:3]):
        rows = mask.new_zeros((*mask.shape[:3], keys + -keys % 16))
        mask = rows[..., :keys].copy_(mask)
    return mask.expand(*p.q.shape[:3], keys)


class CpuFlash(Vendor):
    def forward(self, p: AttentionInputs) -> AttentionResult:
        run = aten._scaled_dot_product_flash_attention_for_cpu.default
        return AttentionResult(*run(p.q, p.k, p.v, 0.0, p.causal, attn_mask=p.mask, scale=p.scale))

    def backward(
        self, p: AttentionInputs, grad: Tensor, done: AttentionResult, of_scores: bool
    ) -> Sequence[Tensor]:
        run = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        return run(grad, p.q, p.k, p.v, *done[:2], 0.0, p.causal, attn_mask=p.mask, scale=p.scale)


class Flash(Vendor):
    def forward(self, p: AttentionInputs) -> AttentionResult:
        run = aten._scaled_dot_product_flash_attention.default
        results = run(p.q, p.k, p.v, p.dropout, p.causal, scale=p.scale)
        return AttentionResult(results[0], results[1], results[6:8])

    def backward(
        self, p: AttentionInputs, grad: Tensor, done: AttentionResult, of_scores: bool
    ) -> Sequence[Tensor]:
        state = done.state or [grad.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ())]
        tensors = (grad, p.q, p.k, p.v, done.output, done.log_sum_exp.contiguous())
        run = aten._scaled_dot_product_flash_attention_backward.default
        return run(
            *tensors, None, None, p.q.shape[2], p.k.shape[2], p.dropout, p.causal, *state, scale=p.scale
        )


class Cudnn(Vendor):
    def forward(self, p: AttentionInputs) -> AttentionResult:
        run = aten._scaled_dot_product_cudnn_attention.default
        results = run(p.q, p.k, p.v, _aligned_mask(p), True, p.dropout, p.causal, scale=p.scale)
        return AttentionResult(results[0], results[1].reshape(p.q.shape[:3]), results[6:8])

    def backward(
        self, p: AttentionInputs, grad: Tensor, done: AttentionResult, of_scores: bool
    ) -> Sequence[Tensor]:
        tensors = (grad, p.q, p.k, p.v, done.output, done.log_sum_exp.contiguous().unsqueeze(3))
        lengths = (None, None, p.q.shape[2], p.k.shape[2])
        state = done.state or _unused_state(grad)
        run = aten._scaled_dot_product_cudnn_attention_backward.default
        return run(*tensors, *state, _aligned_mask(p), *lengths, p.dropout, p.causal, scale=p.scale)


class Efficient(Vendor):
    def forward(self, p: AttentionInputs) -> AttentionResult:
        run = aten._scaled_dot_product_efficient_attention.default
        inputs = p.with_all_heads()[:3]
        output, padded, *state = run(*inputs, _aligned_mask(p), True, p.dropout, p.causal, scale=p.scale)
        return AttentionResult(output, padded[..., : p.q.shape[2]], state)

    def backward(
        self, p: AttentionInputs, grad: Tensor, done: AttentionResult, of_scores: bool
    ) -> Sequence[Tensor]:
        # NVIDIA's kernel reads whole blocks of 32 queries.
        spare = 0 if torch.version.hip else -p.q.shape[2] % 32
        padded = pad(done.log_sum_exp, (0, spare), value=math.inf).contiguous()
        # It also takes the output to be laid out as it writes it.
        output = done.output.transpose(1, 2).contiguous().transpose(1, 2)
        tensors = (grad, *p.with_all_heads()[:3], _aligned_mask(p), output, padded)
        state, wanted = done.state or _unused_state(grad), [True, True, True, of_scores]
        run = aten._scaled_dot_product_efficient_attention_backward.default
        of_q, of_k, of_v, scores = run(*tensors, *state, p.dropout, wanted, p.causal, scale=p.scale)
        return of_q, p.shared(of_k), p.shared(of_v), scores


class Plain(Vendor):
    """Attention in plain ops, for what no kernel takes. It holds all of the scores at once."""

    def _widened(self, p: AttentionInputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`q, k, v` and the scores, in at least f32."""
        q, k, v = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in p.with_all_heads()[:3])
        scores = q @ k.mT * p.scale
        scores = scores if p.mask is None else scores + p.mask
        if p.causal:
            scores.masked_fill_(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -math.inf)
        return q, k, v, scores

    def forward(self, p: AttentionInputs) -> AttentionResult:
        *_, v, scores = self._widened(p)
        # As in the kernels, a query that sees no key gives zeros.
        log_sum_exp = scores.logsumexp(3).nan_to_num(math.nan, math.inf, 0.0)
        weights = (scores - log_sum_exp[..., None]).exp()
        state = [(torch.rand_like(weights) >= p.dropout) / (1 - p.dropout)] if p.dropout else []
        return AttentionResult((math.prod(state, start=weights) @ v).to(p.q.dtype), log_sum_exp, state)

    def backward(
        self, p: AttentionInputs, grad: Tensor, done: AttentionResult, of_scores: bool
    ) -> Sequence[Tensor]:
        q, k, v, scores = self._widened(p)
        weights, grad = (scores - done.log_sum_exp[..., None]).exp(), grad.to(q.dtype)
        of_weights = math.prod(done.state, start=grad @ v.mT)
        scores = weights * (of_weights - (grad * done.output).sum(3, keepdim=True))
        of_k, of_v = scores.mT @ q * p.scale, math.prod(done.state, start=weights).mT @ grad
        return [x.to(p.q.dtype) for x in (scores @ k * p.scale, p.shared(of_k), p.shared(of_v), scores)]

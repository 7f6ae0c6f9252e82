"""Notes what each term of a scalar loss is a mean over, so that ranks' losses can add up to one process's."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from ... import torch_internals as internals

# The kinds of terms. Of a `SUM` it is not known whether its operand was a mean, unless it is divided later.
UNKNOWN, MEAN, SUM, TOTAL = range(4)
_BY_TARGET = ("cross_entropy", "nll_loss")
_BY_ELEMENT = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "binary_cross_entropy")
_BY_ELEMENT += ("binary_cross_entropy_with_logits",)
_SAME_VALUE = ("float", "double", "to", "detach", "clone", "contiguous", "squeeze", "neg")
_thread = threading.local()


class Summand(NamedTuple):
    """A term of a loss. A `MEAN` is the mean over `count` items, multiplied by `factor`."""

    value: Any
    kind: int = UNKNOWN
    count: Any = 0
    factor: Any = 1


def _is_scalar(value: Any) -> bool:
    is_plain = isinstance(value, Tensor) and not isinstance(value, DTensor)
    return is_plain and value.dim() == 0 and value.is_floating_point()


def _is_constant(value: Any) -> bool:
    return not isinstance(value, Tensor) or (not value.requires_grad and value.dim() == 0)


def _loss_term(name: str, result: Tensor, args: Sequence[Any], options: dict[str, Any]) -> Summand:
    reduction = options.get("reduction", "mean")
    if reduction != "mean":
        return Summand(result, TOTAL if reduction == "sum" else UNKNOWN)
    if name in _BY_TARGET and not (target := args[1]).is_floating_point():
        counted, weight = target != options.get("ignore_index", -100), options.get("weight")
        return Summand(
            result, MEAN, (counted if weight is None else weight[target * counted] * counted).sum()
        )
    return Summand(result, MEAN, args[0].numel()) if name in _BY_ELEMENT else Summand(result)


class LossTerms(TorchFunctionMode):
    """Follows scalars through sums and constant factors, from the reductions that make them."""

    def __init__(self) -> None:
        super().__init__()
        # By id, each tensor with its terms. A stack of scalars has those of all its elements.
        self._known: dict[int, tuple[Tensor, list[Summand]]] = {}
        self.is_paused = False

    def of(self, value: Any) -> list[Summand]:
        known = self._known.get(id(value))
        return known[1] if known else [Summand(value.clone() if isinstance(value, Tensor) else value)]

    def note(self, tensor: Tensor, terms: list[Summand]) -> None:
        self._known[id(tensor)] = tensor, terms

    def _scaled(self, name: str, left: Any, right: Any) -> list[Summand] | None:
        if name == "mul" and id(left) not in self._known:
            left, right = right, left
        if id(left) not in self._known or not _is_constant(right):
            return None
        if name == "mul":
            return [
                Summand(value * right, UNKNOWN if kind == SUM else kind, count, factor * right)
                for value, kind, count, factor in self.of(left)
            ]
        return [
            Summand(value / right, kind and MEAN, count * right if kind == MEAN else right, factor)
            for value, kind, count, factor in self.of(left)
        ]

    def _arithmetic(self, name: str, func: Any, args: Sequence[Any], options: Any) -> list[Summand] | None:
        """The terms of the result, from operands that the call has not yet overwritten."""
        if not any(id(operand) in self._known for operand in args[:2]):
            return None
        if any(isinstance(operand, Tensor) and operand.dim() for operand in args[:2]) and name != "to":
            return None
        if name in _SAME_VALUE and id(args[0]) in self._known and not func.__name__.endswith("_"):
            return [
                term._replace(value=func(torch.as_tensor(term.value), *args[1:], **options))
                for term in self.of(args[0])
            ]
        if len(args) != 2 or options:
            return None
        if name in ("add", "sub"):
            right = [t._replace(value=-t.value) if name == "sub" else t for t in self.of(args[1])]
            return self.of(args[0]) + right
        return self._scaled(name, *args) if name in ("mul", "div") else None

    def _reduction(
        self, name: str, result: Tensor, args: Sequence[Any], options: Any
    ) -> list[Summand] | None:
        if name in ("sum", "mean") and id(args[0]) in self._known:
            size = args[0].numel() if name == "mean" else 1
            return [term._replace(value=term.value / size) for term in self.of(args[0])]
        if name in ("sum", "mean"):
            return [Summand(result.clone(), SUM if name == "sum" else MEAN, args[0].numel())]
        if "reduction" in options or name in (*_BY_TARGET, *_BY_ELEMENT):
            return [_loss_term(name, result.clone(), args, options)]
        return None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if self.is_paused or not args:
            return func(*args, **options)
        spelling = getattr(func, "__name__", "")
        name = spelling.removesuffix("_")
        terms = self._arithmetic(name, func, args, options)
        result = func(*args, **options)
        if spelling == "stack" and all(map(_is_scalar, args[0])):
            self.note(result, [term for item in args[0] for term in self.of(item)])
        elif _is_scalar(result) and (terms := terms or self._reduction(name, result, args, options)):
            self.note(result, terms)
        elif spelling == "__setitem__" or (result is args[0] and name != spelling):
            self._known.pop(id(args[0]), None)
        return result


def current() -> LossTerms | None:
    return getattr(_thread, "terms", None)


@contextmanager
def following() -> Iterator[LossTerms]:
    before, terms = current(), LossTerms()
    _thread.terms = terms
    try:
        with terms:
            yield terms
    finally:
        _thread.terms = before


@contextmanager
def paused() -> Iterator[None]:
    """A context for compiled code, whose ops are not the program's own."""
    if (terms := current()) is None or terms.is_paused:
        yield
        return
    modes = internals.function_modes()
    if is_innermost := bool(modes) and modes[-1][0] is LossTerms:
        terms.__exit__(None, None, None)
    terms.is_paused = True
    try:
        yield
    finally:
        terms.is_paused = False
        if is_innermost:
            terms.__enter__()


@contextmanager
def resumed() -> Iterator[None]:
    """A context for a forward that runs eagerly inside `paused`."""
    if (terms := current()) is None or not terms.is_paused:
        yield
        return
    terms.is_paused = False
    try:
        with terms:
            yield
    finally:
        terms.is_paused = True


class WithTerms:
    """A forward to capture that also returns, for each scalar in its result, the first term that is known."""

    def __init__(self, forward: Callable[..., Any], tensors_in: Callable[[Any], list[Tensor]]) -> None:
        self._forward, self._tensors_in = forward, tensors_in

    def __getattr__(self, name: str) -> Any:
        return getattr(self._forward, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, list[tuple[Any, ...]]]:
        with LossTerms() as terms:
            result = self._forward(*args, **kwargs)
        scalars = [tensor for tensor in self._tensors_in(result) if _is_scalar(tensor)]
        firsts = {id(x): next((term for term in terms.of(x) if term.kind), None) for x in scalars}
        return result, [(x, *first[1:]) for x in scalars if (first := firsts[id(x)])]

    @staticmethod
    def unpack(returned: Any) -> Any:
        result, found = returned
        if (terms := current()) is not None:
            for tensor, *rest in found:
                terms.note(tensor, [Summand(tensor.clone(), *rest)])
        return result

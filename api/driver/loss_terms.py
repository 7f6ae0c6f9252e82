"""Notes what each term of a scalar loss is a mean over, so that ranks' losses can add up to one process's."""

import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from ... import torch_internals as internals
from ...frontend.origins import is_library

# The kinds of terms. Of a `SUM` it is not known whether its operand was a mean, unless it is divided later.
# A `TOTAL` is a loss function's sum over the batch, and one that is `WEIGHED` has had its weight.
UNKNOWN, MEAN, SUM, TOTAL, WEIGHED = range(5)
_BY_TARGET = ("cross_entropy", "nll_loss")
_DISTANCES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_BY_ELEMENT = (*_DISTANCES, "kl_div", "binary_cross_entropy", "binary_cross_entropy_with_logits")
_COPIES = ("expand", "expand_as", "repeat", "unsqueeze", "view", "reshape")
_SAME_VALUE = ("float", "double", "to", "detach", "clone", "contiguous", "squeeze", "neg")
_SAME_VALUE += ("type_as", "nan_to_num")
_SIZE_READS = ("__get__", "size", "__len__", "numel", "item", "__int__", "__float__")
_thread = threading.local()


class Summand(NamedTuple):
    """A term of a loss. A `MEAN` is the mean over `count` items, multiplied by `factor`."""

    value: Any
    kind: int = UNKNOWN
    count: Any = 1
    factor: Any = 1
    # Whether it may be a distance between parameters, and not depend on the batch.
    may_be_penalty: bool = False


def _is_scalar(value: Any) -> bool:
    is_plain = isinstance(value, Tensor) and not isinstance(value, DTensor)
    return is_plain and value.dim() == 0 and value.is_floating_point()


def _is_constant(value: Any) -> bool:
    return not isinstance(value, Tensor) or (not value.requires_grad and value.dim() == 0)


def _nonzero(divisor: Any) -> Any:
    return divisor + (divisor == 0) if isinstance(divisor, Tensor) else divisor


def _loss_term(name: str, result: Tensor, args: Sequence[Any], options: dict[str, Any]) -> Summand:
    reduction = options.get("reduction", "mean")
    if reduction == "batchmean":
        return Summand(result, MEAN, args[0].size(0))
    if reduction != "mean":
        return Summand(result, TOTAL if reduction == "sum" else UNKNOWN, may_be_penalty=name in _DISTANCES)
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
        # By id, each clamped scalar with what it was. A count is clamped so that it can be divided by.
        self._unclamped: dict[int, tuple[Tensor, Tensor]] = {}
        # Python numbers that depend on the batch: those that the program has read from tensors.
        self.sizes: set[float] = set()
        self.before_backward: Callable[[Tensor], Tensor] | None = None
        self.before_all_gather: Callable[[Tensor], None] | None = None
        self.is_paused = False

    def of(self, value: Any) -> list[Summand]:
        known = self._known.get(id(value))
        return known[1] if known else [Summand(value.clone() if isinstance(value, Tensor) else value)]

    def note(self, tensor: Tensor, terms: list[Summand]) -> None:
        self._known[id(tensor)] = tensor, terms

    def _is_size(self, number: Any) -> bool:
        if type(number) not in (int, float):
            return True
        near = round(number, 6)
        return near != 1 and any(near == size or near / size in self.sizes for size in self.sizes if size)

    def _multiplied(self, term: Summand, by: Any) -> Summand:
        is_lost = term.kind == SUM or (
            term.kind == TOTAL and self._is_size(by and 1 / by if type(by) in (int, float) else by)
        )
        kind = UNKNOWN if is_lost else term.kind
        return term._replace(value=term.value * by, kind=kind, factor=term.factor * by)

    def _divided(self, term: Summand, by: Any) -> Summand:
        count = by * (self._unclamped[id(by)][1] != 0) if id(by) in self._unclamped else by
        is_mean = term.kind == SUM or (term.kind == TOTAL and self._is_size(by))
        kind = MEAN if is_mean else term.kind
        return term._replace(value=term.value / _nonzero(by), kind=kind, count=term.count * count)

    def _scaled(self, name: str, left: Any, right: Any) -> list[Summand] | None:
        if name == "mul" and (id(left) not in self._known or not _is_constant(right)):
            left, right = right, left
        if id(left) not in self._known or not _is_constant(right):
            return None
        return [(self._multiplied if name == "mul" else self._divided)(term, right) for term in self.of(left)]

    def _arithmetic(self, name: str, func: Any, args: Sequence[Any], options: Any) -> list[Summand] | None:
        """The terms of the result, from operands that the call has not yet overwritten."""
        if not any(id(operand) in self._known for operand in args[:2]):
            return None
        if (
            any(isinstance(operand, Tensor) and operand.dim() for operand in args[:2])
            and name not in _SAME_VALUE
        ):
            return None
        if (
            name in _SAME_VALUE
            and id(args[0]) in self._known
            and not args[0].dim()
            and not func.__name__.endswith("_")
        ):
            return [
                term._replace(value=func(torch.as_tensor(term.value), *args[1:], **options))
                for term in self.of(args[0])
            ]
        if len(args) != 2 or options or name in _SAME_VALUE:
            return None
        if name == "__rsub_":
            name, args = "sub", args[::-1]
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
            return [
                Summand(result.clone(), SUM)
                if name == "sum"
                else Summand(result.clone(), MEAN, args[0].numel())
            ]
        if "reduction" in options or name in (*_BY_TARGET, *_BY_ELEMENT):
            return [_loss_term(name, result.clone(), args, options)]
        return None

    def _prepared(self, name: str, args: Sequence[Any], is_followed: bool) -> Sequence[Any]:
        """The arguments to make a call with."""
        if name == "div" and is_followed and args[0].requires_grad:
            # A rank may have no items where the global batch has some, and 0 / 0 gives NaN gradients.
            is_sum = all(term.kind in (SUM, TOTAL) for term in self.of(args[0]))
            return (args[0], _nonzero(args[1])) if is_sum else args
        self.is_paused = True
        try:
            if name == "backward" and self.before_backward and _is_scalar(args[0]):
                return self.before_backward(args[0]), *args[1:]
            if name.startswith("all_gather") and self.before_all_gather and _is_called_by_program():
                self.before_all_gather(args[1])
            return args
        finally:
            self.is_paused = False

    def _note_result(self, spelling: str, args: Sequence[Any], result: Any) -> None:
        """Follow a call that makes no scalar of a loss."""
        if spelling in _SIZE_READS:
            numbers = result if type(result) is torch.Size else [result]
            self.sizes.update(number for number in numbers if type(number) in (int, float))
        elif spelling in ("clamp", "clamp_min", "clip") and _is_constant(result):
            self._unclamped[id(result)] = result, args[0]
        elif spelling == "stack" and all(map(_is_scalar, args[0])):
            self.note(result, [term for item in args[0] for term in self.of(item)])
        elif spelling in _COPIES and id(args[0]) in self._known and not args[0].dim():
            self.note(result, [t._replace(value=t.value * result.numel()) for t in self.of(args[0])])
        elif spelling == "__setitem__" or (result is args[0] and spelling.endswith("_")):
            self._known.pop(id(args[0]), None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if self.is_paused or not args:
            return func(*args, **options)
        spelling = getattr(func, "__name__", "")
        name = spelling.removesuffix("_")
        terms = self._arithmetic(name, func, args, options)
        result = func(*self._prepared(name, args, bool(terms)), **options)
        if _is_scalar(result) and (terms := terms or self._reduction(name, result, args, options)):
            self.note(result, terms)
        else:
            self._note_result(spelling, args, result)
        return result


def _is_called_by_program() -> bool:
    """Whether the program's own code has called into torch, and not ours."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is not globals())
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    return not is_library(next(name for name in modules if name.partition(".")[0] != "torch"))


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
    """A forward to capture that also returns, for each scalar in its result, that scalar's terms."""

    def __init__(self, forward: Callable[..., Any], tensors_in: Callable[[Any], list[Tensor]]) -> None:
        self._forward, self._tensors_in = forward, tensors_in

    def __getattr__(self, name: str) -> Any:
        return getattr(self._forward, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, list[tuple[Any, ...]]]:
        with LossTerms() as terms:
            result = self._forward(*args, **kwargs)
        scalars = [tensor for tensor in self._tensors_in(result) if _is_scalar(tensor)]
        found = [(x, terms.of(x)) for x in scalars if any(term.kind for term in terms.of(x))]
        # A single term is the scalar itself, and a second output would only change the backward.
        return result, [(x, [(None if len(of) == 1 else t.value, *t[1:]) for t in of]) for x, of in found]

    @staticmethod
    def unpack(returned: Any) -> Any:
        result, found = returned
        if (terms := current()) is not None:
            for tensor, of in found:
                terms.note(tensor, [Summand(tensor.clone() if x is None else x, *rest) for x, *rest in of])
        return result

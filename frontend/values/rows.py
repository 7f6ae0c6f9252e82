"""`list(tensor)` for a tensor whose length is a symbol. Most such lists are only joined again."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class RowList(list[Any]):
    """The rows of `tensor`. Any use as a list puts them in, which fixes the length, and clears `tensor`."""

    tensor: Tensor | None = None

    @staticmethod
    def of(tensor: Tensor) -> "RowList":
        rows = RowList()
        rows.tensor = tensor
        return rows

    def __radd__(self, other: Any) -> Any:
        return list.__add__(other, filled(self)) if isinstance(other, list) else NotImplemented


def whole_of_rows(value: object) -> Tensor | None:
    """The tensor, if `value` is a list of its rows that has not been filled."""
    return value.tensor if type(value) is RowList else None


def filled(value: Any) -> Any:
    """The value, with its rows in it if it is a `RowList`."""
    if (tensor := whole_of_rows(value)) is not None:
        del value.tensor
        list.extend(value, tensor.unbind(0))
    return value


def _filling(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: method(*map(filled, args), **kwargs)


def _add_methods() -> None:
    kept = ("__new__", "__init__", "__getattribute__", "__class_getitem__", "__doc__", "__hash__")
    for name in vars(list).keys() - set(kept):
        setattr(RowList, name, _filling(getattr(list, name)))


_add_methods()

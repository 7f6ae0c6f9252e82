"""Where a checkpoint's flat keys lay in the dictionaries that were saved."""

from typing import Any

KeyPath = tuple[Any, ...]


def put(tree: Any, path: KeyPath, value: object) -> None:
    """Store `value` at `path` in nested containers. In a path, an integer is a place in a list."""
    key, rest = path[0], path[1:]
    if isinstance(tree, list):
        tree.extend([None] * (key + 1 - len(tree)))
    if rest and (tree[key] if isinstance(tree, list) else tree.get(key)) is None:
        tree[key] = [] if isinstance(rest[0], int) else {}
    put(tree[key], rest, value) if rest else tree.__setitem__(key, value)

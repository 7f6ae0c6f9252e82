"""Where a value lies in the program's state."""

from typing import NamedTuple


class Place(NamedTuple):
    """How the guard reaches a value, how a person would name it, and whether it came as an argument."""

    source: str
    path: str
    is_argument: bool = False
    # Whether it lies inside an object that is no module, container or dataclass, such as a cache.
    is_held: bool = False
    # Whether the program would see a symbol that is put in its place.
    is_replaceable: bool = True

    def at(self, source: str, path: str) -> "Place":
        return self._replace(source=source, path=path.lstrip("."))

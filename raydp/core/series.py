"""An immutable sequence that is cheap to add to."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class Series(Sequence[T]):
    """Acts as a tuple, but `plus` takes constant time, as a series shares its list with the one that it grew from."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._items = list(items)
        self._length = len(self._items)

    def plus(self, item: T) -> "Series[T]":
        """Returns this series with `item` at its end."""
        longer = Series[T]()
        longer._items = self._items if len(self._items) == self._length else self._items[: self._length]
        longer._items.append(item)
        longer._length = self._length + 1
        return longer

    def shared_length(self, other: "Series[T]") -> int:
        """Returns the number of items, from the first on, that this series and `other` have in common."""
        if self._items is other._items:
            return min(len(self), len(other))
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] is pair[1], zip(self, other, strict=False)))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        positions = range(self._length)[index]
        return tuple(self._items[each] for each in positions) if isinstance(index, slice) else self._items[positions]

    def __iter__(self) -> Iterator[T]:
        return itertools.islice(self._items, self._length)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Series | tuple) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))


def as_series(items: Sequence[T]) -> Series[T]:
    """Returns `items` as a series, without copying them if they are one."""
    return items if isinstance(items, Series) else Series(items)

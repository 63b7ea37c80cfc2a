"""A cache that lets go of what is no longer asked for."""

from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    """The items that were used since the last `age` but one.

    A limit on their number would not do. Planning goes through the same manifests for each table,
    and with one too many, it would read them all again each time.
    """

    def __init__(self) -> None:
        self._new: dict[K, V] = {}
        self._old: dict[K, V] = {}

    def get(self, key: K) -> V | None:
        if (value := self._new.get(key)) is None and (value := self._old.get(key)) is not None:
            self._new[key] = value
        return value

    def put(self, key: K, value: V) -> V:
        self._new[key] = value
        return value

    def age(self) -> None:
        self._new, self._old = {}, self._new

    def clear(self) -> None:
        self._new, self._old = {}, {}

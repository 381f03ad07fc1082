"""Gathering the things that have to go together."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def grouped(items: Sequence[Item], keys: Callable[[Item], Iterable[object]]) -> list[list[Item]]:
    """Items that share a key, directly or through others. Groups and their items keep the order of `items`."""
    leaders, first_with = list(range(len(items))), dict[object, int]()

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    for index, item in enumerate(items):
        for key in keys(item):
            leaders[leader(index)] = leader(first_with.setdefault(key, index))
    groups: dict[int, list[Item]] = {}
    for index, item in enumerate(items):
        groups.setdefault(leader(index), []).append(item)
    return list(groups.values())

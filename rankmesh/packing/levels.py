"""A forest in the order in which a recurrence runs over it: all roots, then all their children, and so on."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from rankmesh.packing.forest import Forest
from rankmesh.packing.thd import PADDING, Thd

A = TypeVar("A")  # an array of indexes


class Level(NamedTuple, Generic[A]):
    rows: int
    cu_seqlens: A  # of its nodes
    host_cu_seqlens: np.ndarray  # the same, to be read without waiting for a device
    parents: A | None  # for each node, its parent's place in the level before


class Levels(NamedTuple, Generic[A]):
    """In `taps` and `back`, the index one past the last row stands for a row of zeros."""

    levels: list[Level[A]]
    taps: list[A]  # taps[d][i]: where, in the flattened partition, the row d tokens before row i on its path is
    back: A  # for each place of the flattened partition, its row in level order


def by_level(forest: Forest, thd: Thd, taps: int, convert: Callable[[np.ndarray], A]) -> Levels[A]:
    """Taps follow the path to the root across any number of nodes, however short they are."""
    total = len(forest.tokens)
    members: list[list[int]] = [[]]
    depths: list[int] = []
    places: list[int] = []
    previous = np.append(np.arange(-1, total - 1), total)  # the row before the first of a root is `total`, for ever
    for index, node in enumerate(forest.nodes):
        depths.append(0 if node.parent < 0 else depths[node.parent] + 1)
        if depths[index] == len(members):
            members.append([])
        places.append(len(members[depths[index]]))
        members[depths[index]].append(index)
        previous[node.start] = total if node.parent < 0 else forest.nodes[node.parent].stop - 1

    levels, runs = [], [np.empty(0, np.int64)]
    for depth, indexes in enumerate(members):
        nodes = [forest.nodes[index] for index in indexes]
        runs += [np.arange(node.start, node.stop) for node in nodes]
        cu_seqlens = np.cumsum([0, *(node.stop - node.start for node in nodes)])
        parents = convert(np.array([places[node.parent] for node in nodes])) if depth else None
        levels.append(Level(int(cu_seqlens[-1]), convert(cu_seqlens), cu_seqlens, parents))

    rows = order = np.concatenate(runs)
    slots, sources = np.append(thd.slots(), thd.partition.size), []
    for _ in range(taps):
        sources.append(convert(slots[rows]))
        rows = previous[rows]
    flat = thd.partition.ravel()
    return Levels(levels, sources, convert(np.where(flat == PADDING, total, np.argsort(order)[flat])))

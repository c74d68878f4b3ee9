"""One micro-batch as the ranks of a replica share it: padding, the context partition, and attention's blocks."""

from typing import NamedTuple

import msgspec
import numpy as np

from rankmesh.packing.forest import Forest
from rankmesh.spec.topology import Topology

PADDING = -1


class Block(NamedTuple):
    """A run of a rank's queries against a run of the forest's keys. No key is in two blocks of a rank."""

    queries: slice
    keys: slice
    causal: bool  # query `i` of the block sees keys 0 to `i` of it, and so all of them once `i` is past the last
    first: bool  # no earlier block has these queries


class Thd(msgspec.Struct, frozen=True, eq=False):
    """Each tree is one THD sequence, padded at its end so that every rank gets as many rows as any other."""

    cu_seqlens: np.ndarray  # [trees + 1], real
    cu_seqlens_padded: np.ndarray  # [trees + 1]
    partition: np.ndarray  # [cp, L]: the forest rows of each context rank, ascending, or PADDING

    def slots(self) -> np.ndarray:
        """[T]: where each row of the forest is in the flattened partition."""
        flat = self.partition.ravel()
        real = np.flatnonzero(flat != PADDING)
        slots = np.empty(len(real), np.int64)
        slots[flat[real]] = real
        return slots


def lay_out(forest: Forest, topology: Topology) -> Thd:
    """Cut each tree into `2 * cp` chunks, and give each rank a dear one and a cheap one.

    A token's cost grows with its position, so without sharing rank `r` gets chunks `r` and `2 * cp - 1 - r`.
    """
    cp = topology.cp
    chunks = 2 * cp if cp > 1 else 1
    cu_seqlens = np.array([*(node.start for node in forest.nodes if node.parent < 0), len(forest.tokens)], np.int64)
    lengths = np.diff(cu_seqlens)
    padded = lengths + -lengths % (chunks * topology.tp)
    shares = [np.empty((cp, 0), np.int64)]
    for start, length, room in zip(cu_seqlens.tolist(), lengths.tolist(), padded.tolist(), strict=False):
        rows = np.full(room, PADDING)
        rows[:length] = np.arange(start, start + length)
        rows = rows.reshape(chunks, -1)
        if cp > 1:
            positions = np.pad(forest.positions[start : start + length], (0, room - length), constant_values=length)
            by_cost = np.argsort(positions.reshape(chunks, -1).sum(axis=1), kind="stable")
            rows = rows[np.sort(np.stack([by_cost[:cp], by_cost[: cp - 1 : -1]], axis=1), axis=1)]
        shares.append(rows.reshape(cp, -1))
    return Thd(cu_seqlens, np.concatenate([[0], np.cumsum(padded)]), np.concatenate(shares, axis=1))


def attention_blocks(forest: Forest, rows: np.ndarray) -> list[Block]:
    """All that the rank with these `rows` must compute: a block a node, cut where its own rows start or end."""
    places = np.flatnonzero(rows != PADDING)
    own = rows[places]
    is_own = np.zeros(len(forest.tokens), bool)
    is_own[own] = True
    edges = np.flatnonzero(is_own[1:] != is_own[:-1]) + 1
    blocks = []
    for node in forest.nodes:
        inner = edges[np.searchsorted(edges, node.start, "right") : np.searchsorted(edges, node.stop)].tolist()
        last = int(np.searchsorted(own, node.subtree_stop))
        for start, stop in zip([node.start, *inner], [*inner, node.stop], strict=True):
            if (first := int(np.searchsorted(own, start))) < last:
                queries = slice(int(places[first]), int(places[last - 1]) + 1)
                opens_tree = node.parent < 0 and start == node.start
                blocks.append(Block(queries, slice(start, stop), bool(is_own[start]), opens_tree))
    return blocks

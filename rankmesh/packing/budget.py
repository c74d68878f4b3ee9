"""How many packed tokens a micro-batch may have, from an estimate of the memory that they take."""

import math

import msgspec

from rankmesh.spec.lora import Lora
from rankmesh.spec.placement import Holders, placements
from rankmesh.spec.shape import ModelShape
from rankmesh.spec.topology import Topology

_USABLE = 0.7  # of a rank's memory; the rest is for the allocator, libraries and temporaries
_ENOUGH_TOKENS = 16_384  # a rank; beyond this, products get no faster, and only sharing can gain


class Capacity(msgspec.Struct, frozen=True):
    """The packed tokens that a replica can train on at once."""

    plain: int
    recomputing: int
    enough: int

    def budget(self, largest_item: int, recompute: bool | None) -> int:
        """Room for a few of the largest item if possible, or a long prefix would be repeated for each completion."""
        use_plain = recompute is False or (recompute is None and 1.25 * largest_item <= self.plain)
        return max(min(self.plain if use_plain else self.recomputing, max(self.enough, 4 * largest_item)), largest_item)


def capacity(shape: ModelShape, lora: Lora | None, topology: Topology, value_bytes: int, memory_bytes: int) -> Capacity:
    """From a rank's total memory and not from what is free, so that a machine always makes the same plan."""
    room = max(_USABLE * memory_bytes - _state_bytes(shape, lora, topology, value_bytes), 0.02 * memory_bytes)
    # A pipeline rank has 1 / pp of the layers, and up to pp micro-batches in flight.
    values = sum(shape.visits(one) * (1.25 * one.outputs + 0.5 * one.inputs) for one in shape.all_projections())
    if delta := shape.delta_net:  # in float32: a dozen values a channel, and a state and five matrices a chunk of 64
        per_head = 6 * (delta.key_size + delta.value_size) + delta.key_size * delta.value_size / 64 + 5 * 64
        values += len(delta.layers) * delta.value_heads * per_head * 4 / value_bytes
    layer = values / shape.layers
    token_ranks = topology.tp * topology.cp

    def tokens(values_a_token: float) -> int:
        return max(int(room * token_ranks / (values_a_token * value_bytes)) // 256 * 256, 256)

    return Capacity(
        plain=tokens((shape.layers + 2) * layer),
        recomputing=tokens(shape.layers * shape.hidden + 2 * layer),
        enough=_ENOUGH_TOKENS * token_ranks,
    )


def _state_bytes(shape: ModelShape, lora: Lora | None, topology: Topology, value_bytes: int) -> float:
    """Of the first rank, which has the most layers: weights, gradients, and a share of the optimizer's state."""
    stage = topology.ranks // topology.pp
    total = sum(math.prod(held.shape) * value_bytes for held in placements(shape, None, topology, 0)) if lora else 0.0
    for held in placements(shape, lora, topology, 0):
        holders = stage // (topology.ep if held.holders is Holders.EXPERT else topology.tp)
        total += math.prod(held.shape) * (value_bytes + 4 + 16 / holders)
    return total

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
    """The packed tokens that a replica can run at once."""

    plain: int
    recomputing: int
    enough: int

    def budget(self, largest_item: int, recompute: bool | None) -> int:
        """Room for a few of the largest item if possible, or a long prefix would be repeated for each completion."""
        use_plain = recompute is False or (recompute is None and 1.25 * largest_item <= self.plain)
        return max(min(self.plain if use_plain else self.recomputing, max(self.enough, 4 * largest_item)), largest_item)


def capacity(
    shape: ModelShape,
    topology: Topology,
    value_bytes: int,
    memory_bytes: int,
    lora: Lora | None,
    trainable: bool,
    train: bool,
) -> Capacity:
    """For a call that may `train` a slot that may be `trainable`.

    From a rank's total memory and not from what is free, so that a machine always makes the same plan.
    """
    state = _state_bytes(shape, topology, value_bytes, lora, trainable)
    room = max(_USABLE * memory_bytes - state, 0.02 * memory_bytes)
    token_ranks, layer = topology.tp * topology.cp, _layer_values(shape, topology, value_bytes)

    def tokens(values_a_token: float) -> int:
        return max(int(room * token_ranks / (values_a_token * value_bytes)) // 256 * 256, 256)

    # A pipeline rank has 1 / pp of the layers, and up to pp micro-batches in flight.
    kept_layers = shape.layers if train else 0
    return Capacity(
        plain=tokens((kept_layers + 2) * layer),
        recomputing=tokens(kept_layers * shape.hidden + 2 * layer),
        enough=_ENOUGH_TOKENS * token_ranks,
    )


def _layer_values(shape: ModelShape, topology: Topology, value_bytes: int) -> float:
    """What the ranks of a replica together keep for the backward pass, for one token in an average layer."""
    values = sum(shape.visits(one) * (1.25 * one.outputs + 0.5 * one.inputs) for one in shape.all_projections())
    if delta := shape.delta_net:  # in float32: a dozen values a channel, and a state and five matrices a chunk of 64
        per_head = 6 * (delta.key_size + delta.value_size) + delta.key_size * delta.value_size / 64 + 5 * 64
        values += len(delta.layers) * delta.value_heads * per_head * 4 / value_bytes
    gathered_keys = (topology.cp - 1) * 2 * shape.kv_heads * shape.head_size * shape.attention_layers
    return (values + gathered_keys) / shape.layers + (topology.tp - 1) * 2 * shape.hidden


def _state_bytes(shape: ModelShape, topology: Topology, value_bytes: int, lora: Lora | None, trainable: bool) -> float:
    """Of the first rank, which has the most layers: weights, gradients, and a share of the optimizer's state."""
    stage = topology.ranks // topology.pp
    total = sum(math.prod(held.shape) * value_bytes for held in placements(shape, None, topology, 0)) if lora else 0.0
    for held in placements(shape, lora, topology, 0):
        holders = stage // (topology.ep if held.holders is Holders.EXPERT else topology.tp)
        total += math.prod(held.shape) * (value_bytes + trainable * (4 + 16 / holders))
    return total

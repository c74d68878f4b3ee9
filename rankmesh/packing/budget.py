"""How many packed tokens a micro-batch may have, from an estimate of the memory that they take."""

import math

import msgspec

from rankmesh.spec.lora import Lora, trainable_tensors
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
    model_ranks = topology.tp * topology.pp
    frozen = sum(map(math.prod, shape.tensors().values())) if lora else 0
    trained = sum(map(math.prod, trainable_tensors(shape, lora).values()))
    state = (frozen + trained) * value_bytes + trained * (4 + 16 / (topology.dp * topology.cp))
    room = max(_USABLE * memory_bytes - state / model_ranks, 0.02 * memory_bytes)

    # A pipeline rank has 1 / pp of the layers, and up to pp micro-batches in flight.
    projections = shape.all_projections()
    layer = sum(1.25 * projection.outputs + 0.5 * projection.inputs for projection in projections) / shape.layers
    token_ranks = topology.tp * topology.cp

    def tokens(values_a_token: float) -> int:
        return max(int(room * token_ranks / (values_a_token * value_bytes)) // 256 * 256, 256)

    return Capacity(
        plain=tokens((shape.layers + 2) * layer),
        recomputing=tokens(shape.layers * shape.hidden + 2 * layer),
        enough=_ENOUGH_TOKENS * token_ranks,
    )

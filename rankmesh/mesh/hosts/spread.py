"""How many ranks each host gets."""

import math
from collections.abc import Sequence

from rankmesh.spec.topology import Topology


def spread(topology: Topology, gpus: Sequence[int]) -> list[int] | None:
    """As evenly as whole groups allow, or None if the GPUs are too few. Without GPUs, each host's entry is 0.

    Consecutive ranks form tensor groups, and consecutive tensor groups form context groups. These talk the most, so
    each stays in one host where it fits. A host may get no rank.
    """
    ranks, hosts, replica = topology.ranks, len(gpus), topology.tp * topology.cp
    # A CPU host takes any number. But who names several means them to be used, even if that splits a group.
    rooms = gpus if any(gpus) else [ranks if ranks // replica >= hosts else math.ceil(ranks / hosts)] * hosts
    for unit in (replica, topology.tp, 1):
        if sum(room // unit for room in rooms) * unit >= ranks:
            counts = [0] * hosts
            for _ in range(ranks // unit):
                free = [host for host in range(hosts) if counts[host] + unit <= rooms[host]]
                counts[min(free, key=counts.__getitem__)] += unit
            return counts
    return None

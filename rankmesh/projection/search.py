"""The best topologies for a model and a cluster, among those that the trainer can run.

Every topology is estimated in closed form. The best are then packed by the trainer's scheduler and simulated.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from msgspec.structs import replace

from rankmesh.projection.choice import Option, exact, options
from rankmesh.projection.memory import usable_bytes
from rankmesh.projection.projector import Projection, Projector
from rankmesh.projection.setup import Recompute, Setup
from rankmesh.projection.workload import Demand
from rankmesh.spec.fit import misfit
from rankmesh.spec.topology import Topology

_VIRTUAL_STAGES = (2, 3, 4, 6, 8, 12)
_INTERLEAVED = 60  # of the best pipelines, how many are also tried with virtual stages
_SPARE = 5  # finalists beyond those asked for, since the simulation may change their order
_MODES: Sequence[Recompute] = ("none", "full")


class Rejection(NamedTuple):
    topology: Topology
    reason: str
    distance: float = 0.0  # among those of one kind, the nearest to working has the least


class Plan(NamedTuple):
    best: list[Option]  # the fastest first
    fitting: int
    rejected: list[list[Rejection]]  # by kind, the most common first, and in each the nearest to working first


def search(setup: Setup, demand: Demand, gpus: int, top: int) -> Plan:
    """`setup` gives all but the topology and the recomputation."""
    projector, rejections = Projector(setup), []

    def estimated(topology: Topology) -> Option:
        found = options(projector, replace(setup, topology=topology), demand, _MODES)
        return min(found, key=lambda option: option.projection.seconds)

    fitting = []
    for topology in _factorizations(gpus, setup.model.shape.experts is not None):
        if reason := misfit(setup.model.shape, topology) or _pointless(setup, demand, topology):
            rejections.append(Rejection(topology, reason, topology.ranks / topology.dp * topology.ep))
        elif (option := estimated(topology)).projection.fits:
            fitting.append(option)
        else:
            rejections.append(_too_large(option.projection))

    fitting.sort(key=_speed)
    pipelines = [place for place, option in enumerate(fitting) if option.projection.setup.topology.pp > 1]
    for place in pipelines[:_INTERLEAVED]:
        others = (replace(fitting[place].projection.setup.topology, virtual_stages=count) for count in _VIRTUAL_STAGES)
        tried = [estimated(other) for other in others if not misfit(setup.model.shape, other)]
        fitting[place] = min([fitting[place], *tried], key=_speed)

    best: list[Option] = []
    count = len(fitting)
    for option in sorted(fitting, key=_speed):
        if len(best) == top + _SPARE:
            break
        if (final := exact(projector, option, demand, _MODES, shrink=True)).projection.fits:
            best.append(final)
        else:
            rejections.append(_too_large(final.projection))
            count -= 1
    return Plan(sorted(best, key=_speed)[:top], count, _by_kind(rejections))


def _speed(option: Option) -> tuple[bool, float]:
    return not option.projection.fits, option.projection.seconds


def _factorizations(gpus: int, has_experts: bool) -> Iterator[Topology]:
    divisors = [number for number in range(1, gpus + 1) if gpus % number == 0]
    for tp, pp, cp in product(divisors, repeat=3):
        if gpus % (tp * pp * cp) == 0:
            for ep in divisors if has_experts else [1]:
                if gpus // pp % ep == 0:
                    yield Topology(gpus // (tp * pp * cp), tp, pp, cp, ep)


def _pointless(setup: Setup, demand: Demand, topology: Topology) -> str | None:
    if topology.dp > demand.samples:
        return f"dp={topology.dp} leaves replicas without any of the {demand.samples} samples of a batch."
    if topology.tp > setup.hardware.gpus_per_node:
        return f"tp={topology.tp} would send every block's activations between nodes."
    if topology.cp > 1 and demand.longest < 128 * topology.cp:
        return f"cp={topology.cp} leaves a rank under 128 tokens of the longest sample."
    return None


def _too_large(projection: Projection) -> Rejection:
    memory, usable = projection.memory, usable_bytes(projection.setup)
    state = (memory.weights + memory.gradients + memory.optimizer).max()
    if state > usable:
        what, size = "Weights, gradients and the optimizer alone need", state
    else:
        what, size = "Even with recomputation and the smallest micro-batch, a rank needs", projection.peak_bytes
    return Rejection(projection.setup.topology, f"{what} {size / 2**30:.1f} GiB of {usable / 2**30:.1f}.", size)


def _by_kind(rejections: Sequence[Rejection]) -> list[list[Rejection]]:
    kinds = defaultdict(list)
    for rejection in sorted(rejections, key=lambda one: one.distance):
        kinds[re.sub(r"[\d.]+", "", rejection.reason)].append(rejection)
    return sorted(kinds.values(), key=len, reverse=True)

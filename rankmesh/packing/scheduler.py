"""From a batch to each replica's micro-batches. The plan depends on the arguments alone."""

from collections import deque

import numpy as np

from rankmesh.packing.balance import deal
from rankmesh.packing.lineup import Lineup

Plan = list[list[list[int]]]  # for each replica, for each of its micro-batches, the indexes of its items

# What one more micro-batch costs, in tokens: every weight is read again, and matrix products get smaller.
_MICRO_BATCH_OVERHEAD = 32


def schedule(lineup: Lineup, replicas: int, max_tokens: int) -> Plan:
    """No micro-batch exceeds `max_tokens` after sharing, provided that no single item does."""
    return [
        [lineup.order[run].tolist() for run in _cut(lineup, places, max_tokens)] for places in deal(lineup, replicas)
    ]


def _cut(lineup: Lineup, places: np.ndarray, max_tokens: int) -> list[np.ndarray]:
    """The cheapest cuts of one replica's places into runs that fit. A cut costs the prefix that it makes repeat."""
    shared = lineup.shared_within(places)
    running = [0, *np.cumsum(lineup.tokens[places] - shared).tolist()]
    # Places i to j take running[j] - floor[i] tokens. Floor never falls, so the starts that fit form a window.
    floor = (running[:-1] - shared).tolist()
    price = (lineup.cost.prefix(shared) + _MICRO_BATCH_OVERHEAD * lineup.cost.token).tolist()
    best, last_start = 0.0, [0]
    window: deque[tuple[float, int]] = deque()  # rising totals, each with the start of the last run
    for stop in range(1, len(places) + 1):
        total = best + price[stop - 1]
        while window and window[-1][0] >= total:
            window.pop()
        window.append((total, stop - 1))
        while len(window) > 1 and running[stop] - floor[window[0][1]] > max_tokens:
            window.popleft()
        best, start = window[0]
        last_start.append(start)
    runs, stop = [], len(places)
    while stop:
        runs.append(places[last_start[stop] : stop])
        stop = last_start[stop]
    return runs[::-1]

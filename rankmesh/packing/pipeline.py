"""Pipeline schedules as tables: what each pipeline rank does, in order.

With one rank the table is just forward and backward of each micro-batch in turn.
"""

from typing import NamedTuple


class Action(NamedTuple):
    stage: int  # of the pp * virtual_stages; stage s runs on rank s % pp
    micro_batch: int
    backward: bool


Table = list[list[Action]]


def one_forward_one_backward(ranks: int, virtual_stages: int, micro_batches: int) -> Table:
    """1F1B, interleaved where a rank has several stages.

    Interleaving works in rounds of `ranks` micro-batches. For any other number, the table is made for full rounds and
    the missing ones are struck out, which cannot make an action wait for a later one.
    """
    rounds = [range(first, first + ranks) for first in range(0, micro_batches, ranks)]
    table = []
    for rank in range(ranks):
        stages = range(rank, ranks * virtual_stages, ranks)
        forwards = [Action(stage, index, False) for round in rounds for stage in stages for index in round]
        backwards = [Action(stage, index, True) for round in rounds for stage in stages[::-1] for index in round]
        ahead = ranks - 1 - rank
        warm_up = min(ahead if virtual_stages == 1 else 2 * ahead + (virtual_stages - 1) * ranks, len(forwards))
        steady = [action for pair in zip(forwards[warm_up:], backwards, strict=False) for action in pair]
        actions = forwards[:warm_up] + steady + backwards[len(forwards) - warm_up :]
        table.append([action for action in actions if action.micro_batch < micro_batches])
    return table


def forwards_only(table: Table) -> Table:
    return [[action for action in actions if not action.backward] for actions in table]


def source(action: Action, stages: int) -> Action | None:
    """The action whose result this one starts from."""
    if not action.backward:
        return action._replace(stage=action.stage - 1) if action.stage else None
    return action._replace(backward=False) if action.stage == stages - 1 else action._replace(stage=action.stage + 1)


def ticks(table: Table, stages: int) -> list[list[Action | None]]:
    """The table in lock step: in each tick, what each rank does, given all that earlier ticks have produced.

    Ranks post their sends and receives by tick. Both ends of every link thus post them in the same order, which NCCL
    requires, and no wait is for something that comes later.
    """
    done: set[Action | None] = {None}
    cursors = [0] * len(table)
    result = []
    while any(cursor < len(actions) for cursor, actions in zip(cursors, table, strict=True)):
        tick = [
            actions[cursor] if cursor < len(actions) and source(actions[cursor], stages) in done else None
            for cursor, actions in zip(cursors, table, strict=True)
        ]
        if not any(tick):
            raise ValueError("The pipeline schedule deadlocks.")
        cursors = [cursor + (action is not None) for cursor, action in zip(cursors, tick, strict=True)]
        done.update(tick)
        result.append(tick)
    return result

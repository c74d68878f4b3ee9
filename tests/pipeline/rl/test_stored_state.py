"""What later releases must still read."""

from types import SimpleNamespace

from rankmesh.pipeline.rl.state import Counters, RunState, ScenarioOrder

FIRST_RELEASE = {
    "first_step": 7,
    "scenarios": 5,
    "seed": 3,
    "run_id": "0123456789abcdef",
    "position": 12,
    "unfinished": [9, 11],
    "groups": {"trained": 4, "no_variance": 3, "stale": 2, "failed": 1},
    "reward_range": [-0.5, 1.0],
}


def test_the_first_releases_state_is_read_and_its_scenarios_keep_their_order():
    state = RunState.of(SimpleNamespace(extra={"rl": FIRST_RELEASE}))
    assert state == RunState(7, 5, 3, "0123456789abcdef", 12, [9, 11], Counters(4, 3, 2, 1), (-0.5, 1.0))
    assert state.as_extra({})["rl"].keys() >= FIRST_RELEASE.keys()
    order = ScenarioOrder(state.scenarios, state.seed)
    assert [order[position] for position in range(10)] == [0, 1, 3, 2, 4, 0, 3, 4, 2, 1]

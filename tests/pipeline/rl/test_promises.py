"""The names that programs use, and what later releases must still read."""

from types import SimpleNamespace

import pytest

import rankmesh as rm
from rankmesh.pipeline.rl.state import Counters, RunState, ScenarioOrder
from tests.test_public import members, signature

SIGNATURES = {
    "PipelineTrainer": "slot, rollout, scenarios, *, out, steps, groups_per_step=4, "
    f"adam={rm.Adam(lr=1e-5)!r}, max_staleness=2, loss='ppo', loss_options=None, kl=0.0, reference=None, "
    "advantages=None, sampler=None, seed=0, max_rollouts=None, rollout_timeout=600.0, patience=None, "
    "eval_scenarios=None, eval_rollout=None, eval_every=None, save_every=10, keep=3, keep_best=1, max_restarts=5, "
    "tensorboard=None, wandb=None, quiet=False",
    "LocalSampler": "*, device=None, threads=None, max_sequences=256, folder=None",
    "VllmSampler": "url, *, folder=None, api_key=None, retry_seconds=300.0",
    "Completion": "text, prompt_tokens, tokens, logprobs, finish_reason, version, temperature=1.0",
    "Trajectory": "completions, reward, metrics=<factory>",
}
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


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_public_signature_stays(name):
    assert signature(getattr(rm, name)) == SIGNATURES[name]


def test_nothing_else_is_public():
    assert members(rm.Policy) == {"sample", "sample_sync", "tokenizer", "close"}
    assert members(rm.PipelineTrainer) == {"run", "slot", "ending", "restarts"}
    assert members(rm.Completion) == {*rm.Completion.__struct_fields__, "to_sample"}
    assert members(rm.Trajectory) == {*rm.Trajectory.__struct_fields__}
    assert members(rm.LocalSampler) == members(rm.VllmSampler) == set()


def test_the_first_releases_state_is_read_and_its_scenarios_keep_their_order():
    state = RunState.of(SimpleNamespace(extra={"rl": FIRST_RELEASE}))
    assert state == RunState(7, 5, 3, "0123456789abcdef", 12, [9, 11], Counters(4, 3, 2, 1), (-0.5, 1.0))
    assert state.as_extra({})["rl"].keys() >= FIRST_RELEASE.keys()
    order = ScenarioOrder(state.scenarios, state.seed)
    assert [order[position] for position in range(10)] == [0, 1, 3, 2, 4, 0, 3, 4, 2, 1]

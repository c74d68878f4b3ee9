"""Saving, loading and exporting a slot."""

import pytest
import torch

import rankmesh as rm
from tests.cases import assert_close, assert_identical, by_name, completions
from tests.models import save_tiny_model
from tests.reference import Reference
from tests.trainer_rank.test_slots import ADAM, BATCH, scores, train

KINDS = pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])


@pytest.fixture
def rank(tiny_model):
    with rm.TrainerRank(tiny_model()) as rank:
        yield rank


@KINDS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_resuming_is_exact_to_the_bit(tiny_model, tmp_path, full, dtype):
    with rm.TrainerRank(tiny_model(), dtype=dtype) as rank:
        slot = rank.full() if full else rank.lora("policy", rank=3, alpha=5, targets=["q_proj", "down_proj"])
        train(slot, 2)
        slot.save(tmp_path / "step-000002", extra={"cursor": [1, "a"]})
        train(slot, 2)
        expected = slot.weights()
    with rm.TrainerRank(tiny_model(), dtype=dtype) as rank:
        resumed = rank.load(tmp_path)
        assert (resumed.name, resumed.step, resumed.extra) == (slot.name, 2, {"cursor": [1, "a"]})
        train(resumed, 2)
        assert_identical(resumed.weights(), expected)


def test_a_warm_start_takes_the_weights_and_nothing_else(rank, tmp_path):
    slot = rank.lora("policy")
    train(slot, 2)
    slot.save(tmp_path / "checkpoint", extra={"cursor": 1})
    warm, fresh = rank.load(tmp_path / "checkpoint", optimizer=False), rank.load(slot.export(tmp_path / "adapter"))
    assert (warm.name, warm.step, warm.extra) == ("policy-2", 0, {})
    assert_identical(warm.weights(), slot.weights())
    for started in (warm, fresh):
        train(started)
    assert_identical(warm.weights(), fresh.weights())


def test_a_save_is_refused_while_gradients_are_pending_and_never_overwrites(rank, tmp_path):
    slot = rank.lora("policy")
    slot.forward_backward(completions(0))
    with pytest.raises(rm.CheckpointError, match="pending gradients"):
        slot.save(tmp_path)
    slot.optim_step(ADAM)
    slot.save(tmp_path)
    train(slot)
    with pytest.raises(rm.CheckpointError, match="already"):
        slot.save(tmp_path)
    assert rank.load(tmp_path).step == 1


def test_a_step_is_not_saved_where_a_checkpoint_above_would_hide_it(rank, tmp_path):
    slot = rank.lora("policy")
    slot.save(tmp_path)
    with pytest.raises(rm.CheckpointError, match="would hide step-000001"):
        slot.save(tmp_path / "step-000001")


def test_a_checkpoint_of_another_base_model_under_the_same_name_is_refused(tmp_path):
    with rm.TrainerRank(save_tiny_model(tmp_path / "model")) as rank:
        rank.lora("policy").save(tmp_path / "checkpoint")
    with (
        rm.TrainerRank(save_tiny_model(tmp_path / "model", seed=1)) as other,
        pytest.raises(rm.CheckpointError, match="another base model"),
    ):
        other.load(tmp_path / "checkpoint")


def test_a_damaged_checkpoint_leaves_no_slot_behind(rank, tmp_path):
    slot = rank.lora("policy")
    slot.save(tmp_path)
    slot.close()
    (shard,) = tmp_path.rglob("*.safetensors")
    data = bytearray(shard.read_bytes())
    data[-5] ^= 1
    shard.write_bytes(data)
    with pytest.raises(rm.CheckpointError):
        rank.load(tmp_path)
    assert rank.full("policy").name == "policy"


def test_an_empty_folder_is_safe_to_start_from(rank, tmp_path):
    with pytest.raises(rm.CheckpointNotFound):
        rank.load(tmp_path / "run")


@pytest.mark.parametrize("form", ["adapter", "merged", "full"])
def test_an_export_gives_the_same_outputs_in_transformers(rank, tiny_model, tmp_path, form):
    slot = rank.full() if form == "full" else rank.lora("policy", rank=3, alpha=7)
    train(slot, 3)
    url = slot.export(tmp_path / "export", merge=form == "merged")
    reference = Reference(tiny_model(), url) if form == "adapter" else Reference(url)
    with torch.no_grad():
        assert_close(scores(slot), by_name(map(reference.output, BATCH)))

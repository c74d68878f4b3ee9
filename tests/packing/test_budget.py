import functools

from rankmesh import Topology
from rankmesh.packing.budget import capacity
from rankmesh.spec.families import read_shape
from rankmesh.spec.lora import lora_for

SIZES = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
EIGHT_BILLION = read_shape({"model_type": "qwen3", "vocab_size": 151_936, "num_key_value_heads": 8, **SIZES}, "")
LORA = lora_for(EIGHT_BILLION, 16, 32, None)
on_80_gib = functools.partial(capacity, EIGHT_BILLION, Topology(), 2, 80 << 30)


def test_the_base_model_and_a_snapshot_can_score_whatever_an_adapter_trains_on():
    training = on_80_gib(LORA, True, True)
    assert training.plain < training.recomputing
    for lora in (None, LORA):
        assert on_80_gib(lora, False, False).plain > training.recomputing


def test_the_budget_leaves_room_for_completions_beside_a_long_prompt():
    limits = on_80_gib(LORA, True, True)
    assert limits.budget(100, None) == limits.plain
    assert limits.budget(limits.plain, None) == 4 * limits.plain
    assert limits.budget(limits.plain, False) == limits.plain

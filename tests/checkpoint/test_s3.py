"""A trainer on a real S3 server. `test_clouds.py` and `test_faults.py` test the store itself."""

import pytest

from rankmesh import Adam, Topology, Trainer, TrainerRank
from tests.cases import assert_identical, completions
from tests.minio import minio  # noqa: F401


@pytest.fixture
def s3(minio):  # noqa: F811
    return minio


def test_ranks_write_to_the_store_and_other_ranks_resume_from_it(s3, tiny_model):
    with Trainer(tiny_model("qwen3-moe"), topology=Topology(dp=2, ep=2)) as trainer:
        slot = trainer.lora("policy")
        slot.forward_backward(completions(0))
        slot.optim_step(Adam(1e-2))
        slot.save("s3://bucket/trained/step-000001")
        slot.export("s3://bucket/trained-adapter")
        expected = slot.weights().result()
    with TrainerRank(tiny_model("qwen3-moe")) as rank:
        for url in ("s3://bucket/trained", "s3://bucket/trained-adapter"):
            assert_identical(rank.load(url).weights(), expected)

"""The same guarantees on a real S3 server."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
from fsspec.config import conf

from rankmesh import Adam, Checkpoint, CheckpointError, CheckpointNotFound, Topology, Trainer, TrainerRank
from rankmesh.checkpoint.finalize import finalize
from rankmesh.checkpoint.store import open_store
from tests.cases import assert_identical, completions
from tests.checkpoint.saves import assert_holds, deal, make_contents, make_values, save, write_all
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


def test_a_run_is_saved_resumed_and_verified(s3):
    with pytest.raises(CheckpointNotFound):
        Checkpoint.open("s3://bucket/run")
    save("s3://bucket/run/step-000001", make_contents(1))
    values = save("s3://bucket/run/step-000002/", make_contents(2, lora=None, hidden=256, intermediate=300), seed=1)
    checkpoint = Checkpoint.open("s3://bucket/run")
    assert checkpoint.url == "s3://bucket/run/step-000002"
    assert_holds(checkpoint, values)
    checkpoint.verify()


def test_of_racing_saves_one_wins_and_the_others_leave_nothing(s3):
    contents = make_contents()
    saves = [write_all("s3://bucket/race", deal(make_values(contents, seed))) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(finalize, attempt, contents, receipts) for attempt, receipts in saves]
    [winner] = [seed for seed, future in enumerate(futures) if future.exception() is None]
    assert all("already holds" in str(future.exception()) for future in futures if future.exception())
    assert_holds(Checkpoint.open("s3://bucket/race"), make_values(contents, winner))
    assert list(open_store("s3://bucket/race/shards").entries()) == [saves[winner][0].id]


def test_short_empty_and_missing_objects_read_as_such(s3):
    s3.pipe({"bucket/short/a": b"0123", "bucket/short/empty": b""})
    ranges = [("a", 2, 9), ("a", 7, 9), ("a", 1, 1), ("empty", 0, 9), ("gone", 0, 9)]
    assert open_store("s3://bucket/short").read_ranges(ranges) == [b"23", b"", b"", b"", None]


@pytest.mark.parametrize("size", [10, 51 << 20])
def test_a_failed_upload_leaves_neither_an_object_nor_parts(s3, size):
    def chunks():
        yield bytes(size)
        raise OSError("the source failed")

    with pytest.raises(CheckpointError, match="the source failed"):
        open_store("s3://bucket/failed").write_stream("a", chunks())
    gc.collect()
    assert not s3.exists("bucket/failed/a")
    assert s3.list_multipart_uploads("bucket") == []


@pytest.mark.parametrize("url", ["s3://absent", "s3://absent/run"])
def test_a_missing_bucket_is_not_an_invitation_to_start_afresh(s3, url):
    for action in (Checkpoint.open, save):
        with pytest.raises(CheckpointError, match=r"bucket .* does not exist") as caught:
            action(url)
        assert not isinstance(caught.value, CheckpointNotFound)


def test_wrong_credentials_are_not_an_invitation_to_start_afresh(s3, monkeypatch):
    monkeypatch.setitem(conf, "s3", {"key": "rankmesh", "secret": "mistyped"})
    with pytest.raises(CheckpointError, match="credentials") as caught:
        Checkpoint.open("s3://bucket/run")
    assert not isinstance(caught.value, CheckpointNotFound)

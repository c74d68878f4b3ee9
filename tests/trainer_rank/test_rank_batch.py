import pytest

import rankmesh as rm
from rankmesh.trainer_rank import step


def batches_seen(model):
    """Runs on every rank: the fields that its stage built, and the batch's description."""
    seen = []

    class Kept(step.RankBatch):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            seen.append(self)

    group = [rm.Sample([1] * 8), rm.Sample([2] * 3, [3] * 3)]
    with pytest.MonkeyPatch.context() as patch, rm.TrainerRank(model, rm.Topology(cp=2, pp=2)) as rank:
        patch.setattr(step, "RankBatch", Kept)
        rank.base.forward([group])
    (batch,) = seen
    built, params = set(vars(batch)), batch.packed_seq_params
    lengths = params.qkv_format, params.cu_seqlens_q.tolist(), params.cu_seqlens_kv_padded.tolist(), params.max_seqlen_q
    return "tokens" in built, batch.positions.tolist(), batch.padding_mask.tolist(), lengths


def test_each_rank_has_its_rows_of_the_thd_batch_and_only_the_first_stage_has_tokens(world, tiny_model):
    lengths = "thd", [0, 8, 11], [0, 8, 12], 8
    shards = [([0, 1, 6, 7, 0, 0], [False] * 5 + [True]), ([2, 3, 4, 5, 1, 2], [False] * 6)]
    expected = [(first, *shard, lengths) for first in (True, False) for shard in shards]
    assert world(4).run(batches_seen, tiny_model()) == expected

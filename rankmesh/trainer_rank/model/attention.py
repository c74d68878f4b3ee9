"""The attention block. L: a context rank's rows, T: the forest's rows, H and G: query and key-value heads."""

from torch import Tensor

from rankmesh.trainer_rank.kernels.rows import pick
from rankmesh.trainer_rank.model.parts import Model
from rankmesh.trainer_rank.model.rank_batch import RankBatch, Rows
from rankmesh.trainer_rank.parallel.autograd import gather


def attention(model: Model, module: str, x: Tensor, batch: RankBatch, kept: Rows) -> Tensor:
    """All rows give keys and values. Only the `kept` ones ask, and are returned."""
    shape, cp = model.shape, model.grid.cp
    if kept.places is None:
        projected = model.expand(x, kept.sizes, module, "q_proj", "k_proj", "v_proj")
    else:
        projected = model.expand(pick(x, kept.of_shard), kept.sizes, module, "q_proj")
        projected += model.expand(x, batch.all_rows.sizes, module, "k_proj", "v_proj")
    q_LHD, k_LGD, v_LGD = (part.unflatten(1, (part.shape[1] // shape.head_size, shape.head_size)) for part in projected)
    gate_LHD = None
    if shape.gated_attention:
        q_LHD, gate_LHD = q_LHD.unflatten(1, (q_LHD.shape[1] // 2, 2)).unbind(2)
    if shape.qk_norm:
        q_LHD, k_LGD = model.norm(q_LHD, f"{module}.q_norm"), model.norm(k_LGD, f"{module}.k_norm")
    q_LHD = model.kernels.rotate(q_LHD, *(pick(table, kept.of_context) for table in batch.rotation))
    k_LGD = model.kernels.rotate(k_LGD, *batch.rotation)
    k_TGD, v_TGD = (pick(gather(part, cp, [batch.length] * cp.size), batch.forest_order) for part in (k_LGD, v_LGD))
    out_LHD = batch.attention_of(kept)(q_LHD, k_TGD, v_TGD)
    if gate_LHD is not None:
        out_LHD = out_LHD * gate_LHD.sigmoid()
    return model.contract(out_LHD.flatten(1), kept.sizes, f"{module}.o_proj")

"""The Gated DeltaNet block on a forest. A node starts from its parent's final state and its parent's last tokens.

The recurrence needs whole paths, so the context ranks trade their share of the tokens for a share of the heads.
L: a context rank's rows, T: the forest's, G: key heads, R: value heads a key head, K and V: key and value sizes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rankmesh.packing.levels import Levels
from rankmesh.spec.placement import share
from rankmesh.spec.shape import DeltaNet
from rankmesh.trainer_rank.kernels.rows import pick
from rankmesh.trainer_rank.model.parts import Model
from rankmesh.trainer_rank.model.rank_batch import RankBatch, Rows
from rankmesh.trainer_rank.parallel.autograd import exchange


def delta_net(model: Model, delta: DeltaNet, module: str, x: Tensor, batch: RankBatch, kept: Rows) -> Tensor:
    """Reads all rows, and returns the `kept` ones."""
    cp, heads = model.grid.cp, delta.key_heads // model.grid.tp.size
    ratio = delta.value_heads // delta.key_heads
    channels = [delta.key_size, delta.key_size, ratio * delta.value_size]  # of a key head: queries, keys, values

    def by_head(features: Tensor, *widths: int) -> Tensor:
        """[..., G, sum(widths)], from sections that each have all heads."""
        sections = features.split([heads * width for width in widths], -1)
        return torch.cat([part.unflatten(-1, (heads, width)) for part, width in zip(sections, widths, strict=True)], -1)

    projected = model.expand(x, batch.all_rows.sizes, module, *delta.inputs)
    if delta.by_head:
        mixed_LGC, gate_LGC = by_head(projected[0], sum(channels) + channels[2]).split([sum(channels), channels[2]], -1)
        rates = [by_head(projected[1], 2 * ratio)]
    else:
        mixed_LGC, gate_LGC = by_head(projected[0], *channels), projected[1]
        rates = [by_head(part, ratio) for part in projected[2:]]

    shares = [len(share(heads, cp.size, index)) for index in range(cp.size)]
    own = share(heads, cp.size, cp.index)
    traded = exchange(torch.cat([mixed_LGC, *rates], -1).transpose(0, 1), cp, shares, [len(own)] * cp.size)
    rows = _with_zero_row(traded.unflatten(0, (cp.size, len(own))).transpose(1, 2).flatten(0, 1))

    def own_heads(name: str) -> Tensor:
        return model.weights[f"{module}.{name}"].view(heads, ratio)[own.start : own.stop].float()

    taps_DGC = by_head(model.weights[f"{module}.conv1d.weight"][:, 0].T, *channels)[:, own.start : own.stop]
    mixed, rates_TGR = rows.split([sum(channels), 2 * ratio], -1)
    q_TGK, k_TGK, v_TGC = F.silu(_convolve(mixed, taps_DGC, batch.levels)).to(x.dtype).split(channels, -1)
    b_TGR, a_TGR = pick(rates_TGR, batch.levels.taps[0]).chunk(2, -1)
    decay_TGR = -own_heads("A_log").exp() * F.softplus(a_TGR.float() + own_heads("dt_bias"))
    v_THV = v_TGC.unflatten(-1, (ratio, delta.value_size)).flatten(1, 2)
    out_THV = _recur(model, batch.levels, q_TGK, k_TGK, v_THV, decay_TGR.flatten(1), b_TGR.sigmoid().flatten(1))

    back = pick(_with_zero_row(out_THV), batch.levels.back).view(cp.size, batch.length, len(own), channels[2])
    out_LGC = exchange(back.transpose(1, 2).flatten(0, 1), cp, [len(own)] * cp.size, shares).transpose(0, 1)
    out_LHV, gate_LHV = (
        pick(part.flatten(1), kept.of_context).unflatten(1, (heads * ratio, delta.value_size))
        for part in (out_LGC, gate_LGC)
    )
    normed = F.rms_norm(out_LHV, [delta.value_size], model.weights[f"{module}.norm.weight"], model.shape.norm_eps)
    return model.contract((normed * F.silu(gate_LHV.float())).to(x.dtype).flatten(1), kept.sizes, f"{module}.out_proj")


def _with_zero_row(x: Tensor) -> Tensor:
    return torch.cat([x, x.new_zeros(1, *x.shape[1:])])


def _convolve(rows: Tensor, taps_DGC: Tensor, levels: Levels[Tensor]) -> Tensor:
    """A causal convolution along each row's path, whose result is in level order. The last tap reads the row itself."""
    terms = (pick(rows, index) * tap.float() for index, tap in zip(levels.taps[::-1], taps_DGC, strict=True))
    return sum(terms, next(terms))


def _recur(model: Model, levels: Levels[Tensor], *inputs: Tensor) -> Tensor:
    """One call for all nodes of a depth. A parent's state gets the sum of its children's gradients."""
    outputs, states = [], None
    pieces = (tensor[None].split([level.rows for level in levels.levels], 1) for tensor in inputs)
    for level, *arguments in zip(levels.levels, *pieces, strict=True):
        out, states = model.kernels.gated_delta(
            *arguments,
            initial_state=None if states is None else pick(states, level.parents),
            output_final_state=level is not levels.levels[-1],
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=level.cu_seqlens,
            cu_seqlens_cpu=torch.from_numpy(level.host_cu_seqlens),
        )
        outputs.append(out[0])
    return torch.cat(outputs)

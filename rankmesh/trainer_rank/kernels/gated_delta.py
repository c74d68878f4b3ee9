"""The gated delta rule in chunks of matrix products, with the signature of flash-linear-attention's kernel.

For each token and head, with a state S [K, V]:  S *= exp(g);  S += outer(k, beta * (v - k @ S));  out = q @ S.
Within a chunk, the corrections `beta * (v - k @ S)` depend on each other through one triangular system.

N: chunks, C: tokens of a chunk, H: value heads, K and V: the sizes of a key and of a value.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_LONGEST_CHUNK = 64


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """q, k: [B, T, key heads, K]. v: [B, T, H, V]. g, beta: [B, T, H]. States: float32 [sequences, H, K, V].

    With `cu_seqlens`, B is 1 and T holds sequences of those lengths, at least one token each.
    """
    batch, length, heads, value_size = v.shape
    key_heads, key_size = k.shape[2:]
    layout = _lay_out(np.arange(batch + 1) * length if cu_seqlens is None else cu_seqlens.cpu().numpy(), v.device)
    state = v.new_zeros(len(layout.order), heads, key_size, value_size, dtype=torch.float32)
    if initial_state is not None:
        state = initial_state.float().index_select(0, layout.order)
    if not length:
        return v, state if output_final_state else None

    def chunked(x_BTHD: Tensor) -> Tensor:
        """[N, H, C, D]. Padding has no key, no beta and no decay, so it leaves the state as it is."""
        rows = F.pad(x_BTHD.flatten(0, 1).float(), (0, 0, 0, 0, 0, 1)).index_select(0, layout.rows.flatten())
        return rows.unflatten(0, layout.rows.shape).transpose(1, 2)

    if use_qk_l2norm_in_kernel:
        q, k = (x.float() * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q = q * (key_size**-0.5 if scale is None else scale)
    q_NHCK, k_NHCK = (chunked(x).repeat_interleave(heads // max(key_heads, 1), dim=1) for x in (q, k))
    terms = _within_chunks(q_NHCK, k_NHCK, chunked(v), chunked(g[..., None]), chunked(beta[..., None]))

    outputs, finished = [], []
    for step in map(_Terms, *(term.split(layout.active) for term in terms)):
        state, ended = state.split([len(step.values), len(state) - len(step.values)])
        finished.append(ended)
        corrections_NHCV = step.values - step.keys @ state
        outputs.append(step.queries @ state + step.scores @ corrections_NHCV)
        state = state * step.total_decay + step.keys_at_end.mT @ corrections_NHCV
    out = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, layout.places).view(v.shape).to(v.dtype)
    return out, torch.cat([state, *finished[::-1]]).index_select(
        0, layout.order.argsort()
    ) if output_final_state else None


class _Terms(NamedTuple):
    """All of a chunk that does not depend on the state at its start."""

    values: Tensor  # [N, H, C, V]: the corrections if that state were zero
    keys: Tensor  # [N, H, C, K]: what reads that state into the corrections
    queries: Tensor  # [N, H, C, K]: what reads it into the outputs
    scores: Tensor  # [N, H, C, C]
    keys_at_end: Tensor  # [N, H, C, K]: decayed to the chunk's end
    total_decay: Tensor  # [N, H, 1, 1]


def _within_chunks(q_NHCK: Tensor, k_NHCK: Tensor, v_NHCV: Tensor, g_NHC1: Tensor, beta_NHC1: Tensor) -> _Terms:
    # Each span of g is summed by itself. A difference of running sums would lose the digits of a short, late span.
    between_NHCC = g_NHC1.expand(-1, -1, -1, g_NHC1.shape[2]).tril(-1).cumsum(2).exp().tril()
    from_start_NHC1 = g_NHC1.cumsum(2).exp()
    system_NHCC = (beta_NHC1 * (k_NHCK @ k_NHCK.mT) * between_NHCC).tril(-1)
    known = beta_NHC1 * torch.cat([v_NHCV, k_NHCK * from_start_NHC1], -1)
    solved = torch.linalg.solve_triangular(system_NHCC, known, upper=False, unitriangular=True)
    values, keys = solved.split([v_NHCV.shape[-1], k_NHCK.shape[-1]], -1)
    return _Terms(
        values=values,
        keys=keys,
        queries=q_NHCK * from_start_NHC1,
        scores=(q_NHCK @ k_NHCK.mT) * between_NHCC,
        keys_at_end=k_NHCK * between_NHCC[:, :, -1, :, None],
        total_decay=from_start_NHC1[:, :, -1:],
    )


class _Layout(NamedTuple):
    """The first chunk of every sequence, then the second of those that have one, and so on."""

    order: Tensor  # the sequences, longest first, so that those still running are always the first ones
    active: list[int]  # how many are running at each step
    rows: Tensor  # [N, C]; one past the last row is padding
    places: Tensor  # each row's place in the flattened chunks


def _lay_out(cu_seqlens: np.ndarray, device: torch.device) -> _Layout:
    lengths, total = np.diff(cu_seqlens), int(cu_seqlens[-1])
    order = np.argsort(-lengths, kind="stable")
    size = min(_LONGEST_CHUNK, 1 << (-(-total // max(len(lengths), 1)) - 1).bit_length())  # about the mean length
    steps, ranks = np.nonzero(np.arange(0, lengths.max(initial=0), size)[:, None] < lengths[order])
    offsets = steps[:, None] * size + np.arange(size)
    sequences = order[ranks, None]
    rows = np.where(offsets < lengths[sequences], cu_seqlens[sequences] + offsets, total)
    places = np.argsort(rows.ravel(), kind="stable")[:total]
    order_, rows_, places_ = (torch.from_numpy(array).to(device) for array in (order, rows, places))
    return _Layout(order_, np.bincount(steps).tolist(), rows_, places_)

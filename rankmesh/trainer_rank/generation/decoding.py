"""The decoder with a cache. A request's sequences share their prompt's keys and values, which are never copied.

B: a request's sequences, T: its new tokens, P: the prompt's, G: key-value heads, R: query heads for each, D: head size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from rankmesh.spec.shape import EMBEDDING, HEAD, DeltaNet
from rankmesh.trainer_rank.kernels.gated_delta import chunk_gated_delta_rule
from rankmesh.trainer_rank.kernels.linear import Linear
from rankmesh.trainer_rank.model.feed_forward import mixture, mlp
from rankmesh.trainer_rank.model.parts import Model
from rankmesh.trainer_rank.model.rank_batch import Rows
from rankmesh.trainer_rank.model.rope import rotation


@dataclass
class Cache:
    """What B sequences have read. No tensor is changed in place, so a copy costs nothing."""

    length: int = 0
    prompt: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # by layer: keys and values [G, P, D]
    # By layer, with B first: later keys and values, or DeltaNet's last inputs and its state.
    own: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def copy(self) -> "Cache":
        return Cache(self.length, dict(self.prompt), dict(self.own))

    def select(self, sequences: list[int]) -> "Cache":
        own = {layer: (first[sequences], second[sequences]) for layer, (first, second) in self.own.items()}
        return Cache(self.length, dict(self.prompt), own)


@dataclass
class Feed:
    """More of a prompt, or one more token for each sequence."""

    cache: Cache
    tokens: Sequence[int]
    is_prompt: bool

    @property
    def shape(self) -> tuple[int, int]:
        """B and T."""
        return (1, len(self.tokens)) if self.is_prompt else (len(self.tokens), 1)


def read(model: Model, feeds: Sequence[Feed]) -> list[Tensor]:
    """Extends each cache, and returns the logits [B, vocab] of what comes next. The feeds share every product."""
    shape, device, sizes = model.shape, model.device, [len(feed.tokens) for feed in feeds]
    positions = [feed.cache.length + index * feed.is_prompt for feed in feeds for index in range(len(feed.tokens))]
    turn = rotation(shape, torch.tensor(positions, device=device), model.dtype)
    x = model.weights[EMBEDDING][torch.tensor([token for feed in feeds for token in feed.tokens], device=device)]
    for layer in range(shape.layers):
        name = f"model.layers.{layer}"
        normed = model.norm(x, f"{name}.input_layernorm")
        if delta := shape.delta_net_in(layer):
            x = x + _delta_net(model, delta, layer, normed, feeds)
        else:
            x = x + _attention(model, layer, normed, feeds, turn)
        if layer == shape.layers - 1:
            x = torch.cat([part[-feed.shape[0] :] for part, feed in zip(x.split(sizes), feeds, strict=True)])
        normed, rows = model.norm(x, f"{name}.post_attention_layernorm"), Rows([len(x)])
        if experts := shape.experts_in(layer):
            x = x + mixture(model, experts, f"{name}.mlp", normed, rows)[0]
        else:
            x = x + mlp(model, f"{name}.mlp", normed, rows)
    for feed in feeds:
        feed.cache.length += feed.shape[1]
    head = Linear(model.weights[EMBEDDING if shape.tied_head else HEAD])
    (logits,) = model.project(model.norm(x, "model.norm"), head)
    return list(logits.float().split([feed.shape[0] for feed in feeds]))


def _attention(model: Model, layer: int, x: Tensor, feeds: Sequence[Feed], turn: tuple[Tensor, Tensor]) -> Tensor:
    shape, module = model.shape, f"model.layers.{layer}.self_attn"
    projected = model.expand(x, [len(x)], module, "q_proj", "k_proj", "v_proj")
    q, k, v = (part.unflatten(1, (-1, shape.head_size)) for part in projected)
    gate = None
    if shape.gated_attention:
        q, gate = q.unflatten(1, (-1, 2)).unbind(2)
    if shape.qk_norm:
        q, k = model.norm(q, f"{module}.q_norm"), model.norm(k, f"{module}.k_norm")
    q, k = model.kernels.rotate(q, *turn), model.kernels.rotate(k, *turn)
    parts = zip(feeds, *(part.split([len(feed.tokens) for feed in feeds]) for part in (q, k, v)), strict=True)
    out = torch.cat([(_along if feed.is_prompt else _across)(feed.cache, layer, *own) for feed, *own in parts])
    return model.contract((out if gate is None else out * gate.sigmoid()).flatten(1), [len(x)], f"{module}.o_proj")


def _extended(held: dict[int, tuple[Tensor, Tensor]], layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
    before = held.get(layer, (keys[..., :0, :], values[..., :0, :]))
    held[layer] = torch.cat([before[0], keys], -2), torch.cat([before[1], values], -2)
    return held[layer]


def _along(cache: Cache, layer: int, q_THD: Tensor, k_TGD: Tensor, v_TGD: Tensor) -> Tensor:
    k_GPD, v_GPD = _extended(cache.prompt, layer, k_TGD.transpose(0, 1), v_TGD.transpose(0, 1))
    visible_TP = torch.ones(len(q_THD), k_GPD.shape[1], dtype=torch.bool, device=q_THD.device).tril(cache.length)
    inputs = q_THD.transpose(0, 1)[None], k_GPD[None], v_GPD[None]
    return F.scaled_dot_product_attention(*inputs, visible_TP, enable_gqa=True)[0].transpose(0, 1)


def _across(cache: Cache, layer: int, q_BHD: Tensor, k_BGD: Tensor, v_BGD: Tensor) -> Tensor:
    """N: the tokens that a sequence has generated."""
    k_GPD, v_GPD = cache.prompt[layer]
    k_BGND, v_BGND = _extended(cache.own, layer, k_BGD[:, :, None], v_BGD[:, :, None])
    q_BGRD = q_BHD.unflatten(1, (len(k_GPD), -1)) * q_BHD.shape[-1] ** -0.5
    scores = torch.cat([torch.einsum("bgrd,gpd->bgrp", q_BGRD, k_GPD), q_BGRD @ k_BGND.mT], -1)
    shared_BGRP, own_BGRN = scores.float().softmax(-1).to(q_BHD.dtype).tensor_split([k_GPD.shape[1]], -1)
    return (torch.einsum("bgrp,gpd->bgrd", shared_BGRP, v_GPD) + own_BGRN @ v_BGND).flatten(1, 2)


def _delta_net(model: Model, delta: DeltaNet, layer: int, x: Tensor, feeds: Sequence[Feed]) -> Tensor:
    module = f"model.layers.{layer}.linear_attn"
    projected = model.expand(x, [len(x)], module, *delta.inputs)
    if delta.by_head:
        widths = [size // delta.key_heads for size in (*delta.conv_sections, delta.conv_sections[2])]
        *mixed, gate = (part.flatten(1) for part in projected[0].unflatten(1, (delta.key_heads, -1)).split(widths, -1))
        b, a = (part.flatten(1) for part in projected[1].unflatten(1, (delta.key_heads, -1)).chunk(2, -1))
        projected = [torch.cat(mixed, 1), gate, b, a]
    inputs, gate, b, a = projected
    rate, bias = (model.weights[f"{module}.{name}"].float() for name in ("A_log", "dt_bias"))
    decay = -rate.exp() * F.softplus(a.float() + bias)
    taps_CD = model.weights[f"{module}.conv1d.weight"][:, 0].float()
    split = (part.split([len(feed.tokens) for feed in feeds]) for part in (inputs, decay, b.sigmoid()))
    outputs = [
        _recur(delta, feed.cache, layer, taps_CD, *(part.unflatten(0, feed.shape) for part in own))
        for feed, *own in zip(feeds, *split, strict=True)
    ]
    weight = model.weights[f"{module}.norm.weight"]
    normed = F.rms_norm(torch.cat(outputs), [delta.value_size], weight, model.shape.norm_eps)
    return model.contract((normed.flatten(1) * F.silu(gate.float())).to(x.dtype), [len(x)], f"{module}.out_proj")


def _recur(
    delta: DeltaNet, cache: Cache, layer: int, taps_CD: Tensor, x_BTC: Tensor, decay: Tensor, beta: Tensor
) -> Tensor:
    tail, state = cache.own.get(layer) or (x_BTC.new_zeros(1, delta.conv_size - 1, x_BTC.shape[2]), None)
    joined = torch.cat([tail, x_BTC], 1)
    mixed = F.silu((joined.float().unfold(1, delta.conv_size, 1) * taps_CD).sum(-1)).to(x_BTC.dtype)
    sizes = delta.key_size, delta.key_size, delta.value_size
    sections = zip(mixed.split(delta.conv_sections, -1), sizes, strict=True)
    q, k, v = (part.unflatten(-1, (-1, size)) for part, size in sections)
    out, state = chunk_gated_delta_rule(
        q, k, v, decay, beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    assert state is not None
    cache.own[layer] = joined[:, x_BTC.shape[1] :].clone(), state
    return out.flatten(0, 1)

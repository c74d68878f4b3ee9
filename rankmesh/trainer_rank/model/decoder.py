"""The decoder, one pipeline stage at a time."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rankmesh.spec.placement import share
from rankmesh.spec.shape import EMBEDDING
from rankmesh.trainer_rank.kernels.rows import pick
from rankmesh.trainer_rank.model.attention import attention
from rankmesh.trainer_rank.model.delta_net import delta_net
from rankmesh.trainer_rank.model.feed_forward import mixture, mlp
from rankmesh.trainer_rank.model.parts import Model
from rankmesh.trainer_rank.model.rank_batch import RankBatch, Rows
from rankmesh.trainer_rank.parallel.autograd import gather, sum_and_scatter


def embed(model: Model, batch: RankBatch) -> Tensor:
    """Each tensor-parallel rank looks up the tokens in its part of the vocabulary. Padding is in nobody's."""
    tp, pad = model.grid.tp, model.shape.pad_token
    vocabulary = share(model.shape.vocab, tp.size, tp.index)
    tokens_L = batch.tokens - vocabulary.start
    elsewhere_L = (tokens_L < 0) | (tokens_L >= len(vocabulary))
    padding_idx = pad - vocabulary.start if pad is not None and pad in vocabulary else None
    distinct, copies_L = map(batch.tensor, np.unique(np.where(elsewhere_L, 0, tokens_L), return_inverse=True))
    x = pick(F.embedding(distinct, model.weights[EMBEDDING], padding_idx), copies_L)
    return sum_and_scatter(x.masked_fill(batch.tensor(elsewhere_L)[:, None], 0), tp, batch.all_rows.sizes)


def run_layers(
    model: Model,
    layers: range,
    x: Tensor,
    batch: RankBatch,
    wanted: Rows,
    recompute: bool,
    passed: Callable[[int], None] | None = None,
) -> Tensor:
    """After the model's last attention or DeltaNet, no row depends on another, so only the `wanted` ones go on.

    The backward pass calls `passed` with each layer that it has left, but for the first.
    """
    for layer in layers:
        if passed and x.grad_fn:  # autograd runs the newest node first, so this one comes after all of the layer's
            x.register_hook(lambda _, layer=layer: passed(layer))
        kept = wanted if layer == model.shape.layers - 1 else batch.all_rows
        arguments = model, layer, x, batch, kept
        if recompute and torch.is_grad_enabled():
            # Stopping early would skip collectives on some ranks and not on others.
            x = checkpoint(_layer, *arguments, use_reentrant=False, early_stop=False, preserve_rng_state=False)
        else:
            x = _layer(*arguments)
    return x


def final_hidden(model: Model, x: Tensor, wanted: Rows) -> Tensor:
    """The wanted rows of this context rank after the final norm, on each of its tensor-parallel ranks."""
    return gather(model.norm(x, "model.norm"), model.grid.tp, wanted.sizes)


def _layer(model: Model, layer: int, x: Tensor, batch: RankBatch, kept: Rows) -> Tensor:
    name = f"model.layers.{layer}"
    normed = model.norm(x, f"{name}.input_layernorm")
    if delta := model.shape.delta_net_in(layer):
        x = pick(x, kept.of_shard) + delta_net(model, delta, f"{name}.linear_attn", normed, batch, kept)
    else:
        x = pick(x, kept.of_shard) + attention(model, f"{name}.self_attn", normed, batch, kept)
    normed = model.norm(x, f"{name}.post_attention_layernorm")
    if experts := model.shape.experts_in(layer):
        out, batch.expert_loads[layer] = mixture(model, experts, f"{name}.mlp", normed, kept)
        return x + out
    return x + mlp(model, f"{name}.mlp", normed, kept)

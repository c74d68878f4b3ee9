"""The MLP and the mixture of experts. S: this rank's tokens, K: experts a token, E: all experts."""

import torch
from torch import Tensor

from rankmesh.spec.shape import Experts
from rankmesh.spec.stacks import STACKED
from rankmesh.trainer_rank.kernels.rows import pick
from rankmesh.trainer_rank.model.parts import Model
from rankmesh.trainer_rank.model.rank_batch import Rows
from rankmesh.trainer_rank.parallel.autograd import exchange


def mlp(model: Model, module: str, x: Tensor, rows: Rows) -> Tensor:
    gate, up = model.expand(x, rows.sizes, module, "gate_proj", "up_proj")
    return model.contract(model.kernels.gated(gate, up), rows.sizes, f"{module}.down_proj")


def mixture(model: Model, experts: Experts, module: str, x: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    """The output, and how many of this rank's tokens each expert got. No token is dropped, and no padding is routed."""
    real_SH = pick(x, rows.real)
    (logits_SE,) = model.project(real_SH, model.linear(f"{module}.gate"))
    weights_SK, chosen_SK = logits_SE.float().softmax(-1).topk(experts.top_k)
    if experts.normalize:
        weights_SK = weights_SK / weights_SK.sum(-1, keepdim=True)
    sorted_experts, order = chosen_SK.flatten().sort(stable=True)
    # `bincount` would wait for the device, to learn the largest value.
    load_E = torch.searchsorted(sorted_experts, torch.arange(experts.count + 1, device=x.device)).diff()
    answers = _visit_experts(model, f"{module}.{STACKED}", pick(real_SH, order // experts.top_k), load_E)
    answers_SKH = pick(answers, order.argsort()).unflatten(0, chosen_SK.shape)
    out = (answers_SKH * weights_SK[..., None].to(x.dtype)).sum(1)
    if rows.real is not None:
        out = torch.zeros_like(x).index_copy(0, rows.real, out)
    if experts.shared_intermediate:
        (gate_S1,) = model.project(x, model.linear(f"{module}.shared_expert_gate"))
        out = out + gate_S1.sigmoid() * mlp(model, f"{module}.shared_expert", x, rows)
    return out, load_E


def _visit_experts(model: Model, module: str, tokens: Tensor, load_E: Tensor) -> Tensor:
    """`tokens` are sorted by expert, and come back in the same order from the ranks that hold those."""
    ep = model.grid.ep
    if ep.size == 1:
        return _own_experts(model, module, tokens, load_E)
    leaving = load_E.view(ep.size, -1)
    arriving = ep.exchange(leaving, [1] * ep.size, [1] * ep.size)  # [senders, own experts]
    sent, received = torch.stack([leaving.sum(1), arriving.sum(1)]).tolist()  # the one wait: an all-to-all needs sizes
    owners = torch.arange(arriving.shape[1], device=tokens.device).repeat(ep.size)
    order = owners.repeat_interleave(arriving.flatten(), output_size=sum(received)).argsort(stable=True)
    answers = _own_experts(model, module, pick(exchange(tokens, ep, sent, received), order), arriving.sum(0))
    return exchange(pick(answers, order.argsort()), ep, received, sent)


def _own_experts(model: Model, module: str, tokens: Tensor, counts: Tensor) -> Tensor:
    maps = (model.linear(f"{module}.{name}") for name in ("gate_proj", "up_proj", "down_proj"))
    return model.kernels.experts(tokens, counts, *maps, model.lora_scale, model.kernels.matmul)

"""Chooses the form of each operation. A fast form must first reproduce the plain one here, on every rank."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
import torch
from torch import Tensor

from rankmesh.packing.thd import Block
from rankmesh.trainer_rank.kernels.attention import BlockAttention, CpuFlashAttention, PlainAttention, tree_attention
from rankmesh.trainer_rank.kernels.gated_delta import chunk_gated_delta_rule
from rankmesh.trainer_rank.kernels.matmul import Matmul, onednn_is_faster, onednn_matmul, plain_matmul
from rankmesh.trainer_rank.parallel.group import Group

log = logging.getLogger("rankmesh")
T = TypeVar("T")
Random = Callable[..., Tensor]


class Kernels(msgspec.Struct, frozen=True):
    matmul: Matmul
    attention: BlockAttention
    gated_delta: Callable[..., tuple[Tensor, Tensor | None]] = chunk_gated_delta_rule


def select_kernels(device: torch.device, dtype: torch.dtype, world: Group) -> Kernels:
    """Every rank must call this."""

    def proven(name: str, plain: T, fast: T, applies: bool, probe: Callable[[T, Random], Sequence[Tensor]]) -> T:
        problem = _disagreement(plain, fast, probe, device, dtype) if applies else None
        if problem:
            log.warning("Rank %d: %s failed its check, so all ranks use the plain form: %s", world.index, name, problem)
        objections = world.sum_(torch.tensor([float(bool(problem) or not applies)], device=device))
        return plain if objections.item() else fast

    matmul: Matmul = proven("oneDNN", plain_matmul, onednn_matmul, onednn_is_faster(device, dtype), _probe_matmul)
    plain: BlockAttention = PlainAttention()
    return Kernels(
        matmul, proven("flash attention", plain, CpuFlashAttention(), device.type == "cpu", _probe_attention)
    )


def _disagreement(
    plain: Any, fast: Any, probe: Callable[..., Sequence[Tensor]], device: torch.device, dtype: torch.dtype
) -> str | None:
    def run(form: Any) -> Sequence[Tensor]:
        generator = torch.Generator().manual_seed(0)
        return probe(form, lambda *shape: torch.randn(shape, generator=generator).to(device, dtype))

    expected = run(plain)
    try:
        pairs = zip(run(fast), expected, strict=True)
        error = torch.stack([(got.float() - want.float()).norm() / want.float().norm() for got, want in pairs]).max()
    except Exception as failure:
        return f"{type(failure).__name__}: {failure}".splitlines()[0]
    return None if error < (1e-5 if dtype == torch.float32 else 3e-2) else f"it is off by {error:.1e}"


def _probe_matmul(matmul: Matmul, random: Random) -> Sequence[Tensor]:
    return [matmul(random(40, 48), random(56, 48).T), matmul(random(40, 48), random(48, 56), random(40, 56))]


def _probe_attention(kernel: BlockAttention, random: Random) -> Sequence[Tensor]:
    blocks = [
        Block(slice(0, 20), slice(0, 6), causal=False, first=True),
        Block(slice(0, 20), slice(6, 15), causal=True, first=False),
        Block(slice(9, 20), slice(15, 26), causal=True, first=False),
    ]
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [random(*shape).requires_grad_() for shape in ((20, 4, 16), (26, 2, 16), (26, 2, 16))]
        out = tree_attention(inputs[0], inputs[1], inputs[2], blocks, kernel)
        return [out.detach(), *torch.autograd.grad(out, inputs, random(*out.shape))]

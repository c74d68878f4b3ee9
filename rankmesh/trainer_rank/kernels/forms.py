"""The table of operations: for each its plain form, its probe, and its fast forms with the best first."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from rankmesh.trainer_rank.kernels import probes
from rankmesh.trainer_rank.kernels.attention import CpuFlashAttention, PlainAttention, TreeAttention, block_by_block
from rankmesh.trainer_rank.kernels.experts import expert_by_expert
from rankmesh.trainer_rank.kernels.flash_linear import FlashGatedDelta
from rankmesh.trainer_rank.kernels.gated_delta import chunk_gated_delta_rule
from rankmesh.trainer_rank.kernels.grouped import grouped_experts
from rankmesh.trainer_rank.kernels.linear import linears
from rankmesh.trainer_rank.kernels.matmul import Matmul, onednn_is_faster, onednn_matmul, plain_matmul
from rankmesh.trainer_rank.kernels.norm import rms_norm
from rankmesh.trainer_rank.kernels.probes import Setup
from rankmesh.trainer_rank.kernels.transformer_engine import Fp8Linears, FusedNorm, fits_fp8
from rankmesh.trainer_rank.kernels.vocabulary import Scores, score


class Kernels(msgspec.Struct, frozen=True):
    """The forms in use. Each takes the arguments of its plain form."""

    matmul: Matmul
    linears: Callable[..., tuple[Tensor, ...]]  # the projections into and out of a block; not routers or the head
    norm: Callable[..., Tensor]
    attention: TreeAttention
    gated_delta: Callable[..., tuple[Tensor, Tensor | None]]
    experts: Callable[..., Tensor]
    score: Callable[..., Scores]


class Form(NamedTuple):
    name: str
    unsuited: Callable[[Setup], str | None]  # why it is not even tried, as the end of a sentence about it
    load: Callable[[], Any]  # may raise anything
    extra: str | None = None  # of rankmesh, which installs what it needs
    tolerance: float = 0.0  # where it rounds more coarsely than the dtype does
    is_fp8: bool = False


class Operation(NamedTuple):
    name: str
    plain: Any
    probe: Callable[[Any, Setup], Sequence[Tensor]]
    forms: Sequence[Form] = ()


def _onednn(setup: Setup) -> str | None:
    return None if onednn_is_faster(setup.device, setup.dtype) else "is faster only in float32 on AMD with AVX-512"


def _cpu(setup: Setup) -> str | None:
    return None if setup.device.type == "cpu" else "is for CPUs"


def _gpu(setup: Setup) -> str | None:
    return None if setup.device.type == "cuda" else "needs a GPU"


def _fp8(setup: Setup) -> str | None:
    if not setup.fp8:
        return "is used only with dtype='fp8'"
    narrow = f"needs a hidden size of at least 128 that 16 divides, not {setup.sizes.hidden}"
    return _gpu(setup) or (None if fits_fp8(setup.sizes.hidden) else narrow)


def _fused_norm(setup: Setup) -> str | None:
    """It gains little over torch's own, so its absence is not worth a line in the log."""
    return _gpu(setup) or (None if find_spec("transformer_engine") else "is not installed (the 'te' extra)")


def _flex(setup: Setup) -> str | None:
    return _gpu(setup) or (None if setup.sizes.head_size >= 16 else "needs heads of at least 16 features")


def _flash_linear(setup: Setup) -> str | None:
    if not setup.sizes.delta_net:
        return "is for models with Gated DeltaNet"
    return _gpu(setup) or ("would round float32 to TF32" if setup.dtype == torch.float32 else None)


def _grouped(setup: Setup) -> str | None:
    return _gpu(setup) if setup.sizes.has_experts else "is for models with experts"


def _late(module: str, name: str) -> Any:
    """From a file of ours that imports Triton or the compiler, which may be missing and take time to load."""
    return getattr(import_module(f"{__package__}.{module}"), name)


_GPU_FLOAT32 = 1e-4  # GPUs approximate exp

# By the field of Kernels.
OPERATIONS = MappingProxyType(
    {
        "linears": Operation(
            "linears",
            linears,
            probes.linears,
            # E4M3 keeps 4 bits, which puts a product of random numbers off by 4e-2.
            [Form("Transformer Engine fp8", _fp8, Fp8Linears, "te", tolerance=8e-2, is_fp8=True)],
        ),
        "matmul": Operation(
            "matrix products", plain_matmul, probes.matmul, [Form("oneDNN", _onednn, lambda: onednn_matmul)]
        ),
        "norm": Operation("norms", rms_norm, probes.norm, [Form("Transformer Engine", _fused_norm, FusedNorm, "te")]),
        "attention": Operation(
            "attention",
            partial(block_by_block, PlainAttention()),
            probes.attention,
            [
                Form("FlexAttention", _flex, lambda: _late("flex", "FlexTreeAttention")(), "gpu", _GPU_FLOAT32),
                Form("CPU flash attention", _cpu, lambda: partial(block_by_block, CpuFlashAttention())),
            ],
        ),
        "gated_delta": Operation(
            "Gated DeltaNet",
            chunk_gated_delta_rule,
            probes.gated_delta,
            [Form("flash-linear-attention", _flash_linear, FlashGatedDelta, "gpu")],
        ),
        "experts": Operation(
            "experts", expert_by_expert, probes.experts, [Form("grouped_mm", _grouped, lambda: grouped_experts)]
        ),
        "score": Operation(
            "the head",
            score,
            probes.score,
            [Form("Triton", _gpu, lambda: _late("triton_head", "triton_score"), "gpu", _GPU_FLOAT32)],
        ),
    }
)

"""The table of operations: for each its plain form, its probe, and its fast forms with the best first."""

from collections.abc import Callable, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec
from torch import Tensor

from rankmesh.trainer_rank.kernels import probes
from rankmesh.trainer_rank.kernels.attention import CpuFlashAttention, PlainAttention, TreeAttention, block_by_block
from rankmesh.trainer_rank.kernels.experts import expert_by_expert
from rankmesh.trainer_rank.kernels.gated_delta import chunk_gated_delta_rule
from rankmesh.trainer_rank.kernels.linear import linears
from rankmesh.trainer_rank.kernels.matmul import Matmul, onednn_is_faster, onednn_matmul, plain_matmul
from rankmesh.trainer_rank.kernels.norm import rms_norm
from rankmesh.trainer_rank.kernels.probes import Setup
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
    tolerance: float | None = None  # where it rounds more coarsely than the dtype does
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


# By the field of Kernels.
OPERATIONS = MappingProxyType(
    {
        "matmul": Operation(
            "matrix products", plain_matmul, probes.matmul, [Form("oneDNN", _onednn, lambda: onednn_matmul)]
        ),
        "linears": Operation("linears", linears, probes.linears),
        "norm": Operation("norms", rms_norm, probes.norm),
        "attention": Operation(
            "attention",
            partial(block_by_block, PlainAttention()),
            probes.attention,
            [Form("CPU flash attention", _cpu, lambda: partial(block_by_block, CpuFlashAttention()))],
        ),
        "gated_delta": Operation("Gated DeltaNet", chunk_gated_delta_rule, probes.gated_delta),
        "experts": Operation("experts", expert_by_expert, probes.experts),
        "score": Operation("the head", score, probes.score),
    }
)

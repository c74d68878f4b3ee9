"""Norms, the gated activation and rotary embeddings in float32, each as one node that keeps only its inputs."""

import math
import struct
from typing import Any

import torch
from torch import Tensor

from rankmesh.trainer_rank.kernels.cpu.library import Library


def rms_norm(library: Library, x: Tensor, weight: Tensor, eps: float, centered: bool) -> Tensor:
    return _Norm.apply(library, eps, _checked(x, x.shape), _checked(1 + weight if centered else weight, x.shape[-1:]))


def gated(library: Library, gate: Tensor, up: Tensor) -> Tensor:
    return _Gated.apply(library, _checked(gate, gate.shape), _checked(up, gate.shape))


def rotate(library: Library, x_THD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor) -> Tensor:
    table = len(x_THD), 1, min(cos_T1D.shape[-1], x_THD.shape[-1])
    return _Rotate.apply(library, 1, _checked(x_THD, x_THD.shape), _checked(cos_T1D, table), _checked(sin_T1D, table))


def _checked(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if (x.dtype, x.shape) != (torch.float32, shape):
        raise ValueError(f"expected float32 of shape {list(shape)}, not {x.dtype} of {list(x.shape)}")
    return x.contiguous()


def _rows(x: Tensor) -> tuple[int, int]:
    return math.prod(x.shape[:-1]), x.shape[-1]


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Library, eps: float, x: Tensor, weight: Tensor) -> Tensor:
        out, factors = torch.empty_like(x), x.new_empty(*x.shape[:-1], 1)
        library.call("norm_forward", *_rows(x), x, weight, struct.pack("f", eps), out, factors)
        ctx.save_for_backward(x, weight, factors)
        ctx.library = library
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, factors = ctx.saved_tensors
        dx = torch.empty_like(x)
        ctx.library.call("norm_backward", *_rows(x), x, weight, factors, grad.contiguous(), dx)
        dweight = (x * factors).mul_(grad).view(_rows(x)).sum(0) if ctx.needs_input_grad[3] else None
        return None, None, dx, dweight


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Library, gate: Tensor, up: Tensor) -> Tensor:
        out = torch.empty_like(gate)
        library.call("gated_forward", *_rows(gate), gate, up, out)
        ctx.save_for_backward(gate, up)
        ctx.library = library
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        dgate, dup = torch.empty_like(gate), torch.empty_like(up)
        ctx.library.call("gated_backward", *_rows(gate), gate, up, grad.contiguous(), dgate, dup)
        return None, dgate, dup


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Library, sign: int, x_THD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor) -> Tensor:
        out, (tokens, heads, size) = torch.empty_like(x_THD), x_THD.shape
        library.call("rotate", tokens, heads * size, size, cos_T1D.shape[-1], sign, x_THD, cos_T1D, sin_T1D, out)
        ctx.back = library, -sign
        ctx.save_for_backward(cos_T1D, sin_T1D)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _Rotate.apply(*ctx.back, grad.contiguous(), *ctx.saved_tensors), None, None

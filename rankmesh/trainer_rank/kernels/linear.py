"""Linear maps of one input, with their LoRA terms, as a single node of the graph. T: tokens, I: inputs, O: outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rankmesh.trainer_rank.kernels.matmul import Matmul


class Linear(NamedTuple):
    weight: Tensor  # [O, I]
    a: Tensor | None = None  # [rank, I]
    b: Tensor | None = None  # [O, rank]


def linears(x_TI: Tensor, maps: Sequence[Linear], scale: float, matmul: Matmul) -> tuple[Tensor, ...]:
    """`x @ (weight + scale * b @ a).T` for each map. The input is saved once, and its gradient summed in place.

    The maps may be stacks, one for each expert, if `matmul` knows which rows go to which.
    """
    return _Linears.apply(x_TI, scale, matmul, *(tensor for linear in maps for tensor in linear))


def _regroup(tensors: Sequence[Any]) -> list[Linear]:
    return [Linear(*tensors[start : start + 3]) for start in range(0, len(tensors), 3)]


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TI: Tensor, scale: float, matmul: Matmul, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        maps = _regroup(tensors)
        x_TI = x_TI.contiguous()
        outputs = [matmul(x_TI, linear.weight.mT) for linear in maps]
        a_RI = _joined_a(maps)
        low_TR = None if a_RI is None else matmul(x_TI, a_RI.mT).mul_(scale)
        if low_TR is not None:
            for (index, b), part in zip(_adapted(maps), low_TR.chunk(len(_adapted(maps)), dim=1), strict=True):
                outputs[index] = matmul(part, b.mT, outputs[index])
        ctx.save_for_backward(x_TI if any(ctx.needs_input_grad[3:]) else None, low_TR, *tensors)
        ctx.scale, ctx.matmul = scale, matmul
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads_TO: Tensor) -> tuple[Tensor | None, ...]:
        x_TI, low_TR, *tensors = ctx.saved_tensors
        maps, matmul = _regroup(tensors), ctx.matmul
        grads_TO = tuple(grad.contiguous() for grad in grads_TO)
        result: list[Tensor | None] = [None] * len(tensors)
        dx_TI = None
        if (a_RI := _joined_a(maps)) is not None:
            adapted = _adapted(maps)
            dlow_TR = torch.cat([matmul(grads_TO[index], b) for index, b in adapted], dim=1).mul_(ctx.scale)
            parts = zip(
                adapted, matmul(dlow_TR.mT, x_TI).chunk(len(adapted), -2), low_TR.chunk(len(adapted), 1), strict=True
            )
            for (index, _), da, low in parts:
                result[3 * index + 1], result[3 * index + 2] = da, matmul(low.mT, grads_TO[index]).mT
            dx_TI = matmul(dlow_TR, a_RI) if ctx.needs_input_grad[0] else None
        for index, (linear, grad_TO) in enumerate(zip(maps, grads_TO, strict=True)):
            if ctx.needs_input_grad[0]:
                dx_TI = matmul(grad_TO, linear.weight, dx_TI)
            if ctx.needs_input_grad[3 + 3 * index]:
                result[3 * index] = matmul(grad_TO.mT, x_TI)
        return dx_TI, None, None, *result


def _adapted(maps: Sequence[Linear]) -> list[tuple[int, Tensor]]:
    return [(index, linear.b) for index, linear in enumerate(maps) if linear.b is not None]


def _joined_a(maps: Sequence[Linear]) -> Tensor | None:
    factors = [linear.a for linear in maps if linear.a is not None]
    return torch.cat(factors, -2) if factors else None

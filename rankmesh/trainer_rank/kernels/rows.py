"""Picking rows by index, with a backward pass that adds repeated rows in float32 and in a fixed order.

In bfloat16, the sum for a row that is picked a thousand times would stall, and so depend on how a batch is packed.
"""

from typing import Any

import torch
from torch import Tensor


def pick(x: Tensor, index: Tensor | None) -> Tensor:
    """`x[index]`, or all of `x` for None."""
    return x if index is None else _Pick.apply(x, index)


def add_rows_(total: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """Of these two operations, each uses atomics on the other's device, which add in an order that varies."""
    if total.device.type == "cpu":
        return total.index_add_(0, index, rows)
    return total.index_put_((index,), rows, accumulate=True)


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = x.shape
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.new_zeros(ctx.shape, dtype=torch.float32)
        return add_rows_(total, ctx.saved_tensors[0], gradient.float()).to(gradient.dtype), None

"""Matrix products in float32, alone and for all experts at once. Unlike oneDNN's, they build nothing for a new size."""

import struct

import numpy as np
import torch
from torch import Tensor

from rankmesh.trainer_rank.kernels.cpu.library import Library
from rankmesh.trainer_rank.kernels.cpu.rowwise import gated
from rankmesh.trainer_rank.kernels.linear import Linear, linears
from rankmesh.trainer_rank.kernels.matmul import Matmul


def _fields(a: Tensor, b: Tensor, c: Tensor, adds: bool) -> list[int]:
    """A `Product` of matmul.c, for the last two dimensions."""
    (rows, depth), columns = a.shape, b.shape[-1]
    if (b.shape[-2], *c.shape[-2:]) != (depth, rows, columns) or not c.is_contiguous():
        raise ValueError(f"cannot multiply {list(a.shape)} by {list(b.shape)} into {list(c.shape)}")
    if not a.dtype == b.dtype == c.dtype == torch.float32:
        raise TypeError(f"cannot multiply {a.dtype} by {b.dtype} into {c.dtype}")
    return [
        rows,
        columns,
        depth,
        a.data_ptr(),
        *a.stride(),
        b.data_ptr(),
        *b.stride()[-2:],
        c.data_ptr(),
        columns,
        adds,
    ]


def matmul(library: Library, a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    c = a.new_empty(a.shape[0], b.shape[1]) if onto is None else onto.contiguous()
    library.call("products", struct.pack("12q", *_fields(a, b, c, onto is not None)), 1)
    return c


def _by_expert(library: Library, counts_E: np.ndarray, a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    """[N, I] @ [E, I, O] with each expert's own rows or, for a weight's gradient, [O, N] @ [N, I] into [E, O, I]."""
    stack = () if b.dim() == 3 else (len(counts_E),)
    c = a.new_empty(*stack, a.shape[0], b.shape[-1]) if onto is None else onto.contiguous()
    table = np.tile(np.array(_fields(a, b, c, onto is not None), np.int64), (len(counts_E), 1))
    starts, experts = 4 * (np.cumsum(counts_E) - counts_E), 4 * np.arange(len(counts_E))
    table[:, 2 if stack else 0] = counts_E
    table[:, 3] += starts * a.stride(1 if stack else 0)
    table[:, 6] += (starts if stack else experts) * b.stride(0)
    table[:, 9] += (experts if stack else starts) * c.stride(0)
    library.call("products", table.tobytes(), len(table))
    return c


def experts(
    library: Library,
    x_NH: Tensor,
    counts_E: Tensor,
    gate: Linear,
    up: Linear,
    down: Linear,
    scale: float,
    matmul: Matmul,
) -> Tensor:
    counts = counts_E.numpy()
    if (counts.sum(), len(counts)) != (len(x_NH), len(gate.weight)):
        raise ValueError(f"{len(gate.weight)} experts cannot take {len(x_NH)} tokens in groups of {counts}")

    def grouped(a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
        return _by_expert(library, counts, a, b, onto)

    return linears(gated(library, *linears(x_NH, [gate, up], scale, grouped)), [down], scale, grouped)[0]

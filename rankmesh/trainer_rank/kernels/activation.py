"""The steps between matrix products that treat each number or pair alike: the MLP's gate and rotary embeddings."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Callable[[Tensor, Tensor], Tensor]


def gated(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def rotate(x_THD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor) -> Tensor:
    """The sines have the sign that each half of a head needs. Features past the tables' width stay as they are."""
    if (size := cos_T1D.shape[-1]) < x_THD.shape[-1]:
        return torch.cat([rotate(x_THD[..., :size], cos_T1D, sin_T1D), x_THD[..., size:]], -1)
    return torch.addcmul(x_THD * cos_T1D, x_THD.roll(x_THD.shape[-1] // 2, -1), sin_T1D)

"""Root-mean-square norm over the last dimension."""

import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float, centered: bool) -> Tensor:
    """A `centered` norm multiplies by 1 + weight."""
    if centered:  # 1 + weight needs more digits than bfloat16 has
        return F.rms_norm(x.float(), x.shape[-1:], 1 + weight.float(), eps).to(x.dtype)
    return F.rms_norm(x, x.shape[-1:], weight, eps)

"""Memory for a slot's large flat buffers."""

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGES_FROM = 4 << 20  # bytes; numpy's threshold
_ALIGNMENT = 4096


def flat_zeros(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the host, through numpy, which asks for huge pages. Faulting in small ones would be half of a load's time."""
    size = length * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGES_FROM:
        return torch.zeros(length, dtype=dtype, device=device)
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return torch.frombuffer(memory, dtype=dtype, count=length, offset=-memory.ctypes.data % _ALIGNMENT)

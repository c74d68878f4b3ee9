"""Matrix products. Every form computes `a @ b`, plus `onto` if given, whose memory it may reuse."""

from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor


class Matmul(Protocol):
    def __call__(self, a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor: ...


def plain_matmul(a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    return a @ b if onto is None else onto.addmm_(a, b)


def onednn_matmul(a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    # oneDNN would first copy a transposed `a`, and has more overhead a call.
    if not a.is_contiguous() or min(*a.shape, b.shape[1]) < 32:
        return plain_matmul(a, b, onto)
    if onto is None:
        return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(a, onto, b.T, None, "add")


def onednn_is_faster(device: torch.device, dtype: torch.dtype) -> bool:
    """torch sends float32 products to MKL, which is the slower of the two on AMD processors with AVX-512.

    Decided from the processor and not by a timing, so that a machine always rounds the same way.
    """
    cpuinfo = Path("/proc/cpuinfo")
    return (
        (device.type, dtype) == ("cpu", torch.float32)
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and cpuinfo.exists()
        and "AuthenticAMD" in cpuinfo.read_text()
    )

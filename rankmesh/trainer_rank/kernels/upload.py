import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy on the device. Unless it comes from pinned memory, a copy first waits for all the work that is queued."""
    host = torch.tensor(array)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)

"""The host memory that a slot's state is copied to, so that training can go on while it is written."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rankmesh.spec.boxes import Part
from rankmesh.trainer_rank.bucket import Bucket


class Staging:
    """Keeps one idle buffer from save to save: faulting in new pages takes several times as long as the copy."""

    def __init__(self) -> None:
        self._idle: deque[np.ndarray] = deque(maxlen=1)  # the thread that writes gives buffers back

    def capture(self, spans: Sequence[tuple[Bucket, str, Tensor]]) -> "Capture":
        """Each span is of its bucket's length, and comes with the prefix of its tensors' names."""
        size = sum(len(span) for _, _, span in spans)
        memory = self._idle.pop() if self._idle else None
        if memory is None or len(memory) != size:
            memory = np.empty(size, np.float32)
        parts, start = [], 0
        for bucket, prefix, span in spans:
            copy = memory[start : start + len(span)]
            torch.from_numpy(copy).copy_(span)
            parts += bucket.views(copy, prefix)
            start += len(span)
        return Capture(parts, memory, self._idle)


class Capture:
    def __init__(self, parts: list[Part], memory: np.ndarray, idle: deque[np.ndarray]) -> None:
        self.parts, self._memory, self._idle = parts, memory, idle

    def release(self) -> None:
        """Once nothing reads `parts` any more."""
        self._idle.append(self._memory)

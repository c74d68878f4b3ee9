"""The host memory that a slot's state is copied to, so that training can go on while it is written."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rankmesh.checkpoint.disk_writes import aligned_bytes
from rankmesh.checkpoint.index import ITEM_BYTES
from rankmesh.checkpoint.tiles import tile_shape
from rankmesh.spec.boxes import Box


class Staging:
    """Keeps one idle buffer from save to save: faulting in new pages takes several times as long as the copy."""

    def __init__(self, copy_in_tiles: Callable[[Tensor, int, int, Tensor], None]) -> None:
        self._copy_in_tiles = copy_in_tiles
        self._idle: deque[np.ndarray] = deque(maxlen=1)  # the thread that writes gives buffers back

    def capture(self, parts: Sequence[tuple[str, Box, Tensor]]) -> "Capture":
        """The copy is laid out as its shard will be, so the disk can take it from where it is."""
        size = sum(box.size for _, box, _ in parts)
        memory = self._idle.pop() if self._idle else None
        if memory is None or len(memory) != size:
            memory = aligned_bytes(size * ITEM_BYTES).view(np.float32)
        out, start = torch.from_numpy(memory), 0
        for _, box, values in parts:
            if box.size:  # a tile holds whole matrices, or a part of one
                matrix, tile = ((1, 1, *shape)[-2:] for shape in (box.shape, tile_shape(box.shape)))
                self._copy_in_tiles(values.view(-1, *matrix), tile[0], tile[1], out[start : start + box.size])
                start += box.size
        return Capture([(name, box) for name, box, _ in parts], memory, self._idle)


class Capture:
    def __init__(self, boxes: list[tuple[str, Box]], tiled: np.ndarray, idle: deque[np.ndarray]) -> None:
        self.boxes, self.tiled, self._idle = boxes, tiled, idle

    def release(self) -> None:
        """Once nothing reads `tiled` any more."""
        self._idle.append(self.tiled)

from functools import partial

import numpy as np
import pytest
import torch

from rankmesh.checkpoint import tiles
from rankmesh.checkpoint.disk_writes import ALIGNMENT
from rankmesh.spec.boxes import Box, Part
from rankmesh.trainer_rank.kernels.cpu import tiling
from rankmesh.trainer_rank.kernels.cpu.library import Library, obstacle
from rankmesh.trainer_rank.kernels.tiling import copy_in_tiles
from rankmesh.trainer_rank.staging import Staging
from tests.checkpoint.saves import in_storage_order


@pytest.fixture(params=["plain", "C"])
def staging(request):
    if request.param == "C" and obstacle():
        pytest.skip(f"the library {obstacle()}")
    return Staging(copy_in_tiles if request.param == "plain" else partial(tiling.copy_in_tiles, Library()))


def random_parts(rng, count):
    shapes = [tuple(rng.choice([0, 1, 2, 3, 7, 16, 33], rng.integers(1, 5)).tolist()) for _ in range(count)]
    return [Part(str(shape), Box.whole(shape), rng.standard_normal(shape, np.float32)) for shape in shapes]


def capture(staging, parts):
    return staging.capture([(part.name, part.box, torch.from_numpy(part.values).flatten()) for part in parts])


@pytest.mark.parametrize("target", [5, 64, 700, 1 << 15])
def test_a_capture_lies_where_readers_look_for_it(staging, monkeypatch, target):
    monkeypatch.setattr(tiles, "_SMALLEST_TARGET", target)
    monkeypatch.setattr("rankmesh.trainer_rank.kernels.tiling._AT_ONCE", 200)
    rng = np.random.default_rng(target)
    for count in (0, 1, 5, 40):
        parts = random_parts(rng, count)
        captured = capture(staging, parts)
        np.testing.assert_array_equal(captured.tiled, in_storage_order(parts), strict=True)
        assert not captured.tiled.size or captured.tiled.ctypes.data % ALIGNMENT == 0
        captured.release()


def test_memory_is_used_again_only_once_it_is_released(staging):
    parts = random_parts(np.random.default_rng(0), 10)
    first, second = capture(staging, parts), capture(staging, parts)
    assert not np.shares_memory(first.tiled, second.tiled)
    first.release()
    assert np.shares_memory(first.tiled, capture(staging, parts).tiled)

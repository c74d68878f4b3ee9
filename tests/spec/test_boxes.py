import numpy as np

from rankmesh.spec.boxes import Box


def test_a_flat_range_becomes_a_few_boxes_with_the_same_elements_in_the_same_order():
    rng = np.random.default_rng(0)
    for _ in range(500):
        dimensions = rng.integers(1, 4)
        box = Box(tuple(rng.integers(3, size=dimensions).tolist()), tuple(rng.integers(1, 6, size=dimensions).tolist()))
        tensor = rng.random(box.stop)
        first, stop = sorted(rng.integers(box.size + 1, size=2).tolist())
        parts = box.flat_range(first, stop)
        assert [x for part in parts for x in tensor[part.slices].ravel()] == list(
            tensor[box.slices].ravel()[first:stop]
        )
        assert len(parts) <= 2 * dimensions - 1

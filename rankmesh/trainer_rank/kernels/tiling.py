"""The copy of a slot's state to host memory, in the order in which a checkpoint stores it."""

from torch import Tensor


def copy_in_tiles(values_BRC: Tensor, height: int, width: int, out: Tensor) -> None:
    """Fill the flat `out` with each matrix's tiles, in row-major order. The last of an axis may be short."""
    columns = values_BRC.shape[-1]
    if width >= columns:
        out.copy_(values_BRC.flatten())
        return
    start = 0
    for matrix in values_BRC:
        for band in matrix.split(height):  # a device reorders in a temporary, which this keeps small
            whole, rest = band.tensor_split([columns - columns % width], dim=1)
            for tiles in (whole.unflatten(1, (-1, width)).transpose(0, 1), rest):
                out[start : start + tiles.numel()].view(tiles.shape).copy_(tiles)
                start += tiles.numel()

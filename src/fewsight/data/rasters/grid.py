"""Where the tiles of a scene lie, and which spatial block each belongs to."""

import math
from typing import NamedTuple

_SCENES_ENOUGH, _BLOCKS_WANTED = 10, 25
_SMALLEST_BLOCK, _LARGEST_BLOCK = 3, 32


class Stop(NamedTuple):
    """A tile's place along one axis."""

    start: int
    block: int


def stops_along(length: int, size: int, stride: int, block: int, covers_edge: bool) -> list[Stop]:
    """Blocks hold ``block`` tiles along this axis (0: any number), and the last takes what is left over.

    Each block starts afresh, so tiles of different blocks never share a pixel.
    """
    span = size + (block - 1) * stride if block else length
    blocks, stops = max(1, length // span), []
    for number in range(blocks):
        end = length if number == blocks - 1 else (number + 1) * span
        starts = list(range(number * span, end - size + 1, stride))
        if covers_edge and starts and starts[-1] + size < end:
            starts.append(end - size)
        stops += [Stop(start, number) for start in starts]
    return stops


def default_block(height: int, width: int, size: int, stride: int, scenes: int) -> int:
    """Whole scenes where there are enough of them to split by, or else about 25 blocks in all."""
    tiles = height // size * (width // size)
    if scenes >= _SCENES_ENOUGH and tiles <= _LARGEST_BLOCK**2:
        return 0
    side = min(_LARGEST_BLOCK, max(_SMALLEST_BLOCK, math.isqrt(tiles * scenes // _BLOCKS_WANTED)))
    return (side - 1) * size // stride + 1

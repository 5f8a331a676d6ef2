"""Where tiles and the borders between spatial blocks lie, along one axis."""

import math
from collections.abc import Iterable
from itertools import pairwise

# A fifth is held out, and an interval needs about ten groups, or at the very least five.
_BLOCKS_WANTED = 50
_FEWEST_BLOCKS = 25
_SMALLEST_USUAL_SIDE = 2
LARGEST_SIDE = 32


def default_side(tiles: float) -> float:
    """Return the mean side of a block, in tiles, on ground that holds this many tiles without overlap.

    Larger blocks keep more neighbours together, so they shrink below 2 x 2 only to make enough groups.
    """
    side = max(
        math.sqrt(tiles / _BLOCKS_WANTED), min(_SMALLEST_USUAL_SIDE, math.sqrt(tiles / _FEWEST_BLOCKS))
    )
    return min(LARGEST_SIDE, max(1.0, side))


def even_borders(length: int, size: int, stride: int, side: float) -> list[int]:
    """Return the borders between blocks that are about ``side`` times ``size`` long."""
    if stride < size:
        # Tiles can overlap only within a block, so it holds at least two.
        return fixed_borders(length, size, stride, max(2, 1 + round((side - 1) * size / stride)))
    tiles = length // size
    blocks = max(1, round(tiles / side))
    return [round(number * tiles / blocks) * size for number in range(1, blocks)]


def fixed_borders(length: int, size: int, stride: int, block: int) -> list[int]:
    """Return the borders between blocks of ``block`` tiles (0: any number). The last takes the rest."""
    span = size + (block - 1) * stride
    return list(range(span, length - span + 1, span)) if block else []


def tile_starts(length: int, size: int, stride: int, borders: Iterable[int], covers_edge: bool) -> list[int]:
    """Return where each tile starts.

    Each block starts afresh, so that no tile crosses a border. One too short for a tile joins the next.
    """
    edges = [0]
    for border in sorted(borders):
        if edges[-1] + size <= border <= length - size:
            edges.append(border)
    starts: list[int] = []
    for start, end in pairwise([*edges, length]):
        starts += range(start, end - size + 1, stride)
        if covers_edge and starts[-1] + size < end:
            starts.append(end - size)
    return starts

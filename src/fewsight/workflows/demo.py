"""``demo``: ``run`` on tiles of photographs that scikit-image ships."""

import io
import itertools
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data as photographs

from fewsight.core.budget import command_clock
from fewsight.core.config import Overrides
from fewsight.core.csv_text import csv_text
from fewsight.core.files import atomic_path
from fewsight.core.messages import say
from fewsight.data.io.cache import make_root
from fewsight.workflows.run.api import run
from fewsight.workflows.run.result import RunResult

# Only files inside scikit-image's wheel: its other samples are downloaded.
_PHOTOGRAPHS = (
    "brick",
    "grass",
    "gravel",
    "immunohistochemistry",
    "hubble_deep_field",
    "chelsea",
    "camera",
    "coins",
)
_TILE = 32
_STRIDE = 16
_BLOCK = 96
_LARGEST_SIDE = 512


def demo(
    out: str | Path = "fewsight-demo",
    *,
    budget: str = "60s",
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> RunResult:
    """Learn, offline, to tell which of eight photographs a small grey tile was cut from."""
    with command_clock():
        table = _write_tiles(make_root() / "demo" / "photographs.csv")
        say("The demo: which of eight photographs was this 32-pixel grey tile cut from?")
        return run(table, out, budget=budget, from_scratch=True, seed=seed, device=device, settings=settings)


def _write_tiles(table: Path) -> Path:
    """Write the tiles and their label table.

    Tiles overlap only inside a block, and each block is a group, so no test pixel is ever trained on.
    """
    rows = []
    offsets = range(0, _BLOCK - _TILE + 1, _STRIDE)
    for name in _PHOTOGRAPHS:
        grey = np.asarray(Image.fromarray(getattr(photographs, name)()).convert("L"))
        grey = grey[:_LARGEST_SIDE, :_LARGEST_SIDE]
        for down, across in np.ndindex(grey.shape[0] // _BLOCK, grey.shape[1] // _BLOCK):
            block = grey[down * _BLOCK :, across * _BLOCK :]
            for top, left in itertools.product(offsets, offsets):
                path = f"{name}/{down}-{across}-{top}-{left}.png"
                rows.append((path, name, f"{name} {down}-{across}"))
                if not (table.parent / path).exists():
                    buffer = io.BytesIO()
                    Image.fromarray(block[top : top + _TILE, left : left + _TILE]).save(buffer, format="PNG")
                    with atomic_path(table.parent / path, durable=False) as scratch:
                        scratch.write_bytes(buffer.getvalue())
    with atomic_path(table) as scratch:
        scratch.write_bytes(csv_text(("path", "label", "group"), rows).encode())
    return table

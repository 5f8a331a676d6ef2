"""What the benchmarks of detail share: tables of chosen images, and paired intervals over groups."""

import csv
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fewsight.data.image_dataset import ImageDataset

BUDGET = ("--budget", "3m")
_MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
_STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]


def write_table(
    path: Path, images: ImageDataset, rows: Sequence[int], **columns: Mapping[int, object]
) -> Path:
    with path.open("w", newline="") as file:
        cells = ([images.file(row), *(each[row] for each in columns.values())] for row in rows)
        csv.writer(file).writerows([["path", *columns], *cells])
    return path


def standardised(file: str, size: tuple[int, int]) -> torch.Tensor:
    """[1, 3, H, W], stretched, as ImageNet's models take it."""
    picture = Image.open(file).convert("RGB").resize(size[::-1], Image.Resampling.BICUBIC)
    return ((torch.tensor(np.array(picture)).permute(2, 0, 1) / 255 - _MEAN) / _STD)[None]


def dinov2_patches(files: Sequence[str]) -> list[torch.Tensor]:
    """The last layer's [1024, 384] patches at 448 px, by transformers in float32."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    with torch.no_grad():
        return [model(standardised(file, (448, 448))).last_hidden_state[0, 1:].half() for file in files]


def with_bootstrap(value: Callable[[np.ndarray], float], groups: np.ndarray, sign: str = "") -> str:
    """``value`` of all rows, in points, with the percentiles of a bootstrap over their groups."""
    members = [np.flatnonzero(groups == each) for each in np.unique(groups)]
    draws = np.random.default_rng(0).integers(len(members), size=(500, len(members)))
    values = [value(np.concatenate([members[each] for each in draw])) for draw in draws]
    numbers = 100 * np.array([value(np.arange(len(groups))), *np.percentile(values, [2.5, 97.5])])
    return "{} ({} to {})".format(*(f"{each:{sign}.1f}" for each in numbers))

"""The head of masks: a small network on what every map holds at a pixel.

That is a hypercolumn, as in "Hypercolumns for Object Segmentation and Fine-grained Localization". The coarse
maps say what is there, and the colours and the fine maps put the edges where the image has them. It is
trained on a sample of the pixels, in which rare classes are frequent.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fewsight.core.devices import has_fast_bf16
from fewsight.core.generators import current_generator, private_initialisation
from fewsight.heads.base import Arrays, LabelledFeatures, UnlabelledFeatures
from fewsight.heads.map_head import MapHead
from fewsight.targets.base import Target

USUAL_STEPS = 600
_BATCH = 1024
_HIDDEN = (128, 64)
_RATE = 4e-3
_WEIGHT_DECAY = 1.0
_DROPOUT = 0.2
_MAP_DROPOUT = 0.25
"""How often a whole map is hidden. A few images would otherwise be learned by their colours alone."""
_BALANCE = 0.35
"""A class's pixels count by its share to the minus this power: 0 is all alike, and 1 all classes alike."""
_DICE_WEIGHT = 2.0
_EMPHASIS_ON_SPECTRA = 16.0
"""On a first map of over three bands. A network of colours mixes those, and cannot tell them apart."""
_ROWS_FOR_STATISTICS = 4096
_NEVER = -1e4


def training_flops(width: int, steps: int) -> float:
    """Return about what a fit on hypercolumns of this width costs."""
    return 4.0 * steps * _BATCH * width * _HIDDEN[0]


@dataclass(frozen=True, eq=False)
class PixelClassifier(MapHead):
    """Its rows are pixels. Their y [m, 2] is the class, and how many pixels the row stands for."""

    widths: tuple[int, ...] = ()
    """Of the maps, which lie side by side in a row."""
    steps: int = USUAL_STEPS
    device: torch.device | str = "cpu"
    weights: Arrays = field(default_factory=dict, repr=False)

    kind = "pixel classifier"

    def fit(
        self,
        train: LabelledFeatures,
        target: Target,
        seed: int,
        validation: LabelledFeatures | None = None,
        unlabelled: UnlabelledFeatures | None = None,
    ) -> Self:
        widths = self.widths or train.features.shape[1:]
        classes = len(target.names)
        mean, factors = _standardising(train.features, widths)
        is_learned = np.bincount(train.y[:, 0].astype(np.int64), minlength=classes) > 0
        with private_initialisation(seed, "pixel classifier"):
            network = _PixelNetwork(sum(widths), classes)
        with private_initialisation(seed, "pixels to learn from"), torch.enable_grad():
            _train(network.to(self.device), train, mean, factors, widths, self.steps)
        weights = {name: value.cpu().numpy() for name, value in network.state_dict().items()}
        weights["first.weight"] = weights["first.weight"] * factors.numpy()
        weights["first.bias"] = weights["first.bias"] - weights["first.weight"] @ mean.numpy()
        weights["last.bias"] = np.where(is_learned, weights["last.bias"], np.float32(_NEVER))
        return replace(self, weights=weights)

    def scores(self, features: np.ndarray) -> np.ndarray:
        network = self.network_on(torch.device("cpu"))
        assert isinstance(network, _PixelNetwork)
        with torch.no_grad():
            return network.rest(network.first(torch.from_numpy(features).float())).numpy()

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(self.weights)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        return cls(weights=arrays)

    def as_module(self) -> nn.Module:
        with torch.device("meta"):
            network = _PixelNetwork(self.weights["first.weight"].shape[1], len(self.weights["last.bias"]))
        network.load_state_dict(
            {name: torch.tensor(each) for name, each in self.weights.items()}, assign=True
        )
        return network.eval()


class _PixelNetwork(nn.Module):
    """Two hidden layers, beside a linear path that carries further from a few images."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.first = nn.Linear(width, _HIDDEN[0] + classes)
        self.second = nn.Linear(*_HIDDEN)
        self.last = nn.Linear(_HIDDEN[1], classes)

    def forward(self, maps: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return logits on the grid of the first map. The first layer is applied before maps are enlarged."""
        by_grid: dict[tuple[int, ...], torch.Tensor] = {}
        for each, weight in zip(
            maps, self.first.weight.split([each.shape[1] for each in maps], dim=1), strict=True
        ):
            grid = tuple(each.shape[2:])
            projected = each.permute(0, 2, 3, 1) @ weight.T
            by_grid[grid] = by_grid[grid] + projected if grid in by_grid else projected
        (finest, total), *others = by_grid.items()
        total = total + self.first.bias
        for _, coarse in others:
            total += functional.interpolate(coarse.permute(0, 3, 1, 2), finest, mode="bilinear").permute(
                0, 2, 3, 1
            )
        return self.rest(total).permute(0, 3, 1, 2)

    def rest(self, first: torch.Tensor, kept: torch.Tensor | None = None) -> torch.Tensor:
        """Return logits [..., C] from the first layer's output. ``kept`` is a mask of dropout."""
        hidden = first[..., : _HIDDEN[0]].relu()
        hidden = hidden if kept is None else hidden * kept
        return first[..., _HIDDEN[0] :] + self.last(self.second(hidden).relu())


def _standardising(features: np.ndarray, widths: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each column's mean and factor. A narrow map is raised, so that wide ones do not drown it."""
    sample = torch.from_numpy(features[:: math.ceil(len(features) / _ROWS_FOR_STATISTICS)]).float()
    spreads = sample.std(dim=0, correction=0).split(list(widths))
    factors = [(384 / max(len(own), 16)) ** 0.25 / (own + 0.1 * own.mean() + 1e-3) for own in spreads]
    if widths[0] > 3:
        factors[0] *= _EMPHASIS_ON_SPECTRA
    return sample.mean(dim=0), torch.cat(factors)


def _train(
    network: _PixelNetwork,
    train: LabelledFeatures,
    mean: torch.Tensor,
    factors: torch.Tensor,
    widths: Sequence[int],
    steps: int,
) -> None:
    device = network.last.bias.device
    dtype = torch.bfloat16 if has_fast_bf16(device) else torch.float32
    rows = torch.cat(
        [((part - mean) * factors).to(device, dtype) for part in torch.from_numpy(train.features).split(4096)]
    )
    y = torch.tensor(train.y[:, 0], dtype=torch.int64, device=device)
    pixels = torch.tensor(train.y[:, 1], dtype=torch.float32, device=device)
    of_class = functional.one_hot(y, len(network.last.bias)).float()
    balanced = pixels * (pixels @ of_class)[y] ** -_BALANCE
    balanced /= balanced.mean()

    def kept(columns: int, rate: float) -> torch.Tensor:
        return ((torch.rand(_BATCH, columns) > rate) / (1 - rate)).to(device, dtype)

    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    for step in range(steps):
        done = (step + 0.5) / steps
        optimiser.param_groups[0]["lr"] = _RATE * min(10 * done, (1 + math.cos(math.pi * done)) / 2)
        batch = torch.randint(len(rows), (_BATCH,), generator=current_generator()).to(device)
        inputs = rows[batch]
        for part, factor in zip(
            inputs.split(list(widths), dim=1), kept(len(widths), _MAP_DROPOUT).T, strict=True
        ):
            part *= factor[:, None]
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            logits = network.rest(network.first(inputs), kept(_HIDDEN[0], _DROPOUT)).float()
        entropy = -(logits.log_softmax(dim=1) * of_class[batch]).sum(dim=1)
        loss = (entropy * balanced[batch]).mean() + _DICE_WEIGHT * _dice_loss(
            logits, of_class[batch], pixels[batch]
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def _dice_loss(logits: torch.Tensor, of_class: torch.Tensor, pixels: torch.Tensor) -> torch.Tensor:
    """Return one minus the mean soft Dice score, in which a class of few pixels counts as any other."""
    predicted = logits.softmax(dim=1)
    true = pixels @ of_class
    dice = 2 * (pixels @ (predicted * of_class)) / (pixels @ predicted + true)
    return 1 - dice.sum() / (true > 0).sum()

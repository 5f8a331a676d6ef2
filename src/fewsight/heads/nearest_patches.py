"""The head of anomalies: how far each patch is from the nearest patch of a good image.

It follows PatchCore ("Towards Total Recall in Industrial Anomaly Detection") and "AnomalyDINO: Boosting
Patch-based Few-shot Anomaly Detection with DINOv2". Departures: several layers are searched apart, after a
partial whitening; and each image gives the bank its own coreset, so that to leave an image out of the bank
is as if it had never been there.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fewsight.core.devices import has_fast_bf16
from fewsight.core.seeds import numpy_generator
from fewsight.heads.base import Arrays, LabelledFeatures, UnlabelledFeatures
from fewsight.heads.map_head import MapHead
from fewsight.nn.ops.matmul import linear
from fewsight.targets.base import Target

BANK_SIZE = 12_288
WORST_PATCHES = 3
"""An image's score is the mean of so many of its highest patches."""
_LAYERS = 3
_COARSEST_STRIDE = 16
_SHRINKAGE = 8.0
"""What is added to each variance before whitening, in mean variances."""
_PATCHES_FOR_WHITENING = 8192
_WIDTH_FOR_CORESETS = 64
_QUERIES_AT_ONCE = 512
_BLOCK = 128
_FAR = -1e9


def patches_of(maps: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], tuple[int, int]]:
    """Return the layers that are searched, each as [n · h · w, D], and the one grid that they are on."""
    colours, *layers = maps
    # A convolutional net's last map is too coarse for a small defect, and its first says too little.
    fine = [each for each in layers if 2 * colours.shape[-1] <= _COARSEST_STRIDE * each.shape[-1]]
    layers = (fine or layers)[-_LAYERS:]
    grid = layers[-1].shape[-2], layers[-1].shape[-1]
    on_grid = [
        each if each.shape[-2:] == grid else functional.interpolate(each, grid, mode="area")
        for each in layers
    ]
    return [each.permute(0, 2, 3, 1).flatten(0, 2) for each in on_grid], grid


@dataclass(frozen=True, eq=False)
class NearestPatches(MapHead):
    """A bank of good patches, of bounded size. Its rows are patches, and their groups are images."""

    widths: tuple[int, ...] = ()
    """Of the layers, which lie side by side in a row."""
    means: Sequence[np.ndarray] = field(default=(), repr=False)
    whitenings: Sequence[np.ndarray] = field(default=(), repr=False)
    banks: Sequence[np.ndarray] = field(default=(), repr=False)
    """[M, D] for each layer: whitened, and scaled so that the layers count alike."""
    owners: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False)
    """[M] the image of each of the bank's patches. It is not stored."""

    kind = "nearest patches"

    def fit(
        self,
        train: LabelledFeatures,
        target: Target,
        seed: int,
        validation: LabelledFeatures | None = None,
        unlabelled: UnlabelledFeatures | None = None,
    ) -> Self:
        rng = numpy_generator(seed, "bank of patches")
        sample = self._layers(train.features[np.sort(rng.permutation(len(train))[:_PATCHES_FOR_WHITENING])])
        means, whitenings = zip(*map(_whitening, sample), strict=True)

        def whitened(rows: np.ndarray) -> list[torch.Tensor]:
            layers = self._layers(train.features[rows])
            return [
                (each - mean) @ matrix for each, mean, matrix in zip(layers, means, whitenings, strict=True)
            ]

        images = np.unique(train.groups)
        projections = [
            matrix @ torch.from_numpy(rng.standard_normal((len(matrix), _WIDTH_FOR_CORESETS), np.float32))
            for matrix in whitenings
        ]
        kept = []
        for image in images:
            rows = np.flatnonzero(train.groups == image)
            layers = self._layers(train.features[rows])
            points = torch.stack([each @ onto for each, onto in zip(layers, projections, strict=True)]).sum(
                dim=0
            )
            kept.append(rows[_farthest_first(points.numpy(), max(1, BANK_SIZE // len(images)))])
        rows = np.concatenate(kept)
        return replace(
            self,
            means=[each.numpy() for each in means],
            whitenings=[each.numpy() for each in whitenings],
            banks=[each.half().numpy() for each in whitened(rows)],
            owners=train.groups[rows],
        )

    def _layers(self, rows: np.ndarray) -> list[torch.Tensor]:
        layers = torch.from_numpy(rows).float().split(list(self.widths or rows.shape[1:]), dim=1)
        return list(map(_unit_length, layers))

    def distances(self, patches: np.ndarray, barred: np.ndarray | None = None) -> np.ndarray:
        """Return [m, layers] squared distances to the bank, without its rows that are ``barred`` [M]."""
        network = self.network_on(torch.device("cpu"))
        assert isinstance(network, _BankSearch)
        layers = torch.from_numpy(patches).float().split([len(each) for each in self.means], dim=1)
        with torch.no_grad():
            return network.distances(layers, None if barred is None else torch.from_numpy(barred)).numpy()

    def scaled(self, usual: np.ndarray) -> Self:
        """Return the head whose layers count alike, given each one's ``usual`` squared distance."""
        factors = (usual * len(usual)) ** -0.5
        return replace(
            self,
            whitenings=[
                each * np.float32(factor) for each, factor in zip(self.whitenings, factors, strict=True)
            ],
            banks=[each * np.float16(factor) for each, factor in zip(self.banks, factors, strict=True)],
        )

    def scores(self, features: np.ndarray) -> np.ndarray:
        return np.sqrt(self.distances(features).sum(axis=1, keepdims=True))

    def arrays(self) -> dict[str, np.ndarray]:
        parts = {"mean": self.means, "whitening": self.whitenings, "bank": self.banks}
        return {f"{name}.{layer}": each for name, own in parts.items() for layer, each in enumerate(own)}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        layers = range(len(arrays) // 3)
        means, whitenings, banks = (
            [arrays[f"{name}.{at}"] for at in layers] for name in ("mean", "whitening", "bank")
        )
        return cls(tuple(map(len, means)), means, whitenings, banks)

    def as_module(self) -> nn.Module:
        return _BankSearch(self)

    @property
    def note(self) -> str:
        return f"a bank of {len(self.banks[0]):,} patches"


def image_score(patches: np.ndarray) -> float:
    """Return the score of an image whose patches have these distances."""
    return float(np.sort(patches, axis=None)[-WORST_PATCHES:].mean())


def _unit_length(patches: torch.Tensor) -> torch.Tensor:
    # The floor leaves nearly blank patches of raw pixels short, where their direction would be noise.
    return patches / (patches.square().sum(dim=1, keepdim=True) + 1).sqrt()


def _whitening(patches: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the mean, and the matrix that damps the directions in which good patches vary most."""
    mean = patches.mean(dim=0)
    variances, axes = torch.linalg.eigh(((patches - mean).T @ (patches - mean)).double() / len(patches))
    usual = variances.mean().clamp(min=1e-8)
    return mean, (axes / ((variances + _SHRINKAGE * usual) * len(mean)).sqrt()).float()


def _farthest_first(points: np.ndarray, count: int) -> np.ndarray:
    """Return ``count`` rows, each of which is the farthest from those before it."""
    if count >= len(points):
        return np.arange(len(points))
    norms = np.einsum("nd,nd->n", points, points)
    nearest = np.full(len(points), np.inf, np.float32)
    chosen = [0]
    for _ in range(count - 1):
        np.minimum(nearest, norms + norms[chosen[-1]] - 2 * (points @ points[chosen[-1]]), out=nearest)
        chosen.append(int(nearest.argmax()))
    return np.array(chosen)


class _BankSearch(nn.Module):
    """From an encoder's maps to each patch's distance from the bank, as [n, 1, h, w]."""

    def __init__(self, head: NearestPatches) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(_LayerSearch, head.means, head.whitenings, head.banks))

    def forward(self, maps: Sequence[torch.Tensor]) -> torch.Tensor:
        layers, grid = patches_of(maps)
        return self.distances(layers).sum(dim=1).sqrt().reshape(-1, 1, *grid)

    def distances(self, layers: Sequence[torch.Tensor], barred: torch.Tensor | None = None) -> torch.Tensor:
        return torch.stack(
            [search(each, barred) for search, each in zip(self.layers, layers, strict=True)], dim=1
        )


class _LayerSearch(nn.Module):
    """Finds the nearest patch by one product, which may be rough, and then measures the distance exactly."""

    def __init__(self, mean: np.ndarray, whitening: np.ndarray, bank: np.ndarray) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(mean))
        self.whitening = nn.Buffer(torch.tensor(whitening))
        self.bank = nn.Buffer(torch.tensor(bank).float())
        self.halved_norms = nn.Buffer(self.bank.square().sum(dim=1) / 2)

    def forward(self, patches: torch.Tensor, barred: torch.Tensor | None) -> torch.Tensor:
        queries = (_unit_length(patches) - self.mean) @ self.whitening
        if torch.compiler.is_exporting():
            nearest = (queries @ self.bank.T - self.halved_norms).argmax(dim=1)
        else:
            nearest = self._nearest(queries, barred)
        return (queries - self.bank[nearest]).square().sum(dim=1)

    @cached_property
    def _padded(self) -> torch.Tensor:
        rough = torch.bfloat16 if self.bank.is_cpu and has_fast_bf16(self.bank.device) else torch.float32
        return functional.pad(self.bank, (0, 0, 0, -len(self.bank) % _BLOCK)).to(rough)

    def _nearest(self, queries: torch.Tensor, barred: torch.Tensor | None) -> torch.Tensor:
        bank = self._padded
        offsets = -self.halved_norms if barred is None else (-self.halved_norms).masked_fill(barred, _FAR)
        offsets = functional.pad(offsets, (0, len(bank) - len(offsets)), value=_FAR).to(bank.dtype)
        found = []
        for part in queries.to(bank.dtype).split(_QUERIES_AT_ONCE):
            # A maximum is many times quicker than its place, so the place is sought in one block alone.
            closeness = linear(part, bank, offsets).unflatten(1, (-1, _BLOCK))
            block = closeness.amax(dim=2).argmax(dim=1)
            within = closeness[torch.arange(len(part), device=part.device), block].argmax(dim=1)
            found.append(block * _BLOCK + within)
        return torch.cat(found)

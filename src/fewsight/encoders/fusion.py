"""Several layers of several encoders, side by side, as one encoder. Nothing here imports PyTorch."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import NonNegativeInt

from fewsight.core.errors import FewsightError
from fewsight.core.feature_blocks import FeatureBlock
from fewsight.core.records import read_record, write_record
from fewsight.core.results import Record
from fewsight.core.run_folder import FUSION_FILE, FUSION_FOLDER
from fewsight.data.dataset import Dataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.image_table import ImageTable
from fewsight.data.io.large_arrays import stacked
from fewsight.encoders.base import Encoder, Precision
from fewsight.encoders.preprocessing import batch_rows

_ROWS_AT_ONCE = 4096
# The weights of a network's last layer, and of its earlier layers together. Over ten domains, the
# accuracy is flat around these.
_WEIGHTS = (3.0, 1.5)
_WEIGHTS_FOR_TEXTURE = (0.3, 1.0)
_WEIGHT_OF_PATCHES = 8.0
_TEXTURE_SHARE_OF_SIZE = 0.6
_SMALLEST_FOR_TEXTURE = 96


def size_for_texture(sizes: Iterable[int], lead_size: int) -> int:
    """Return the one of a convolutional model's ``sizes`` that suits it beside a ViT of this size."""
    wanted = max(_SMALLEST_FOR_TEXTURE, _TEXTURE_SHARE_OF_SIZE * lead_size)
    return min(sizes, key=lambda size: abs(size - wanted))


def layer_to_fuse(part: Encoder) -> str:
    """Return the layer of ``part`` that a fusion reads."""
    return "multilayer" if part.inner_widths else "pooled"


def width_when_fused(part: Encoder) -> int:
    """Return the width of that layer."""
    return part.width + sum(part.inner_widths)


def _blocks_of(part: Encoder, is_for_texture: bool) -> list[FeatureBlock]:
    last, earlier = _WEIGHTS_FOR_TEXTURE if is_for_texture else _WEIGHTS
    if part.keeps_spots:
        return [FeatureBlock(part.width, _WEIGHT_OF_PATCHES, False, None)]
    channels = range(part.channels) if part.channels > 1 else [None]
    widths = part.inner_widths[: len(part.inner_widths) // part.channels]
    pooled = [FeatureBlock(part.width // part.channels, last, not is_for_texture, each) for each in channels]
    return pooled + [
        FeatureBlock(width, earlier / len(widths), False, each) for each in channels for width in widths
    ]


class _StoredFusion(Record):
    names: tuple[str, ...]
    main: NonNegativeInt
    for_texture: tuple[bool, ...] = ()


class FusedEncoder(Encoder):
    """Joins the pooled features and the earlier layers of its parts, each of which reads images its own way.

    The features are left on their own scales. A head weighs them by ``blocks``.
    """

    kind = "fused"
    is_cached = False  # Its parts are.

    def __init__(self, parts: Sequence[Encoder], for_texture: Sequence[bool] = (), main: int = 0) -> None:
        """Join ``parts``, of which those ``for_texture`` count mostly by their earlier layers.

        The part ``main`` stands for the whole wherever one network is needed.
        """
        self._parts = tuple(parts)
        self.main = main
        self._roles = roles = for_texture or [False] * len(parts)
        self.blocks = tuple(
            block for part, role in zip(parts, roles, strict=True) for block in _blocks_of(part, role)
        )
        self.name = " + ".join(part.name for part in parts)
        self.width = sum(block.width for block in self.blocks)
        self.parameter_count = sum(part.parameter_count for part in parts)
        self.image_table = ImageTable.joined(*(part.image_table for part in parts))
        self.pretrained_sources = tuple(
            dict.fromkeys(name for part in parts for name in part.pretrained_sources)
        )
        self.can_be_quantised = any(part.can_be_quantised for part in parts)
        self.has_changed = any(part.has_changed for part in parts)

    @property
    def parts(self) -> tuple[Encoder, ...]:
        return self._parts

    @property
    def flops(self) -> float:  # type: ignore[override]
        return sum(part.flops for part in self._parts)

    @property
    def precision(self) -> Precision:  # type: ignore[override]
        """The lower precision that any part computes in. The parts that gain nothing from it stay in fp32."""
        return next((part.precision for part in self._parts if part.precision != "fp32"), "fp32")

    @property
    def view(self) -> str:
        first, *others = dict.fromkeys(part.view for part in self._parts)
        fit = first.rpartition(" to ")[0]
        return " and ".join([first, *(view.removeprefix(f"{fit} ") for view in others)])

    @property
    def single(self) -> Encoder:
        return self._parts[self.main]

    def fingerprint(self) -> str:
        return " + ".join(f"{part.fingerprint()} {layer_to_fuse(part)}" for part in self._parts)

    def with_precision(self, precision: Precision) -> Self:
        parts = tuple(part.with_precision(precision) for part in self._parts)
        if all(new is old for new, old in zip(parts, self._parts, strict=True)):
            return self
        other = copy.copy(self)
        other._parts = parts
        return other

    def with_main(self, main: int) -> Self:
        """Return a copy that another part stands for."""
        other = copy.copy(self)
        other.main = main
        return other

    def with_part(self, part: Encoder) -> Self:
        """Return the fusion with a further part, whose features come last and are there for texture."""
        return type(self)([*self._parts, part], [*self._roles, True], self.main)

    def pooled_part(self, index: int) -> Encoder:
        """Return a part's pooled features alone, taken from what the fusion has embedded already."""
        return _PooledPart(self._parts[index])

    def features(self, dataset: Dataset, layer: str = "pooled") -> np.ndarray:
        if not isinstance(dataset, ImageDataset) or not len(dataset) or layer != "pooled":
            return super().features(dataset, layer)
        columns = [part.features(dataset, layer_to_fuse(part)) for part in self._parts]
        return stacked(_side_by_side(columns), len(dataset))

    def batches(
        self, images: ImageDataset, layers: Sequence[str] = ("pooled",)
    ) -> Iterator[dict[str, np.ndarray]]:
        columns = [part.embed(images, layer_to_fuse(part)) for part in self._parts]
        return ({"pooled": batch} for batch in _side_by_side(columns))

    def save(self, folder: Path) -> None:
        """Write the main part as the folder's own encoder, and the others into folders below it."""
        for part, place in zip(self._parts, self.folders_in(folder), strict=True):
            part.save(place)
        names = tuple(part.name for part in self._parts)
        write_record(
            folder / FUSION_FILE, _StoredFusion(names=names, main=self.main, for_texture=tuple(self._roles))
        )

    def folders_in(self, folder: Path) -> list[Path]:
        """Return where each part lies in an output folder."""
        return _part_folders(folder, len(self._parts), self.main)

    @classmethod
    def stored_in(cls, folder: Path, load_part: Callable[[Path], Encoder]) -> Self:
        """Return the fusion that :meth:`save` wrote, with each part loaded from its own folder."""
        stored = read_record(folder / FUSION_FILE, _StoredFusion)
        if stored.main >= len(stored.names) or len(stored.for_texture) not in (0, len(stored.names)):
            raise FewsightError(f"{folder / FUSION_FILE} is damaged. Restore it or run again.")
        places = _part_folders(folder, len(stored.names), stored.main)
        parts = [load_part(place).renamed(name) for place, name in zip(places, stored.names, strict=True)]
        return cls(parts, stored.for_texture, stored.main)


def _part_folders(folder: Path, count: int, main: int) -> list[Path]:
    return [
        folder if index == main else folder / FUSION_FOLDER / f"part-{index + 1}" for index in range(count)
    ]


def _side_by_side(columns: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    # Each may be too large for memory, and lie on disk.
    for rows in batch_rows(len(columns[0]), _ROWS_AT_ONCE):
        yield np.hstack([each[rows] for each in columns])


class _PooledPart(Encoder):
    """The first columns of a part's ``multilayer``, which are its pooled features."""

    is_cached = False

    def __init__(self, part: Encoder) -> None:
        self._part = part
        self.name = part.name
        self.width = part.width
        self.parameter_count = part.parameter_count
        self.flops = part.flops
        self.precision = part.precision
        self.preprocessing = part.preprocessing
        self.image_table = part.image_table
        self.pretrained_sources = part.pretrained_sources

    def features(self, dataset: Dataset, layer: str = "pooled") -> np.ndarray:
        return self._part.features(dataset, layer_to_fuse(self._part))[:, : self.width]

"""The masks and heat maps that the report shows. They are picked by their scores, and not for their looks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fewsight.data.bands import preview
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.masks.writing import class_colours
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.resizing import resize
from fewsight.evaluation.rows import Scored
from fewsight.predictor.heat_maps import anomaly_levels
from fewsight.reporting.assets import ImageRow, ReportAssets
from fewsight.reporting.overlays import nearest_resized, thumbnail_size, under_heat, under_mask
from fewsight.reporting.tables import percent
from fewsight.targets.base import Calibration, Target
from fewsight.targets.masks import Masks

_SIDE = 400
_RANKS = {"The worst": 0.0, "A poor one": 0.25, "The median": 0.5, "The best": 1.0}
_OF_EACH_KIND = 3


def shown_picture(
    images: ImageDataset, row: int, scaling: PixelScaling, bands: Sequence[int] | None, side: int
) -> np.ndarray:
    """Return one image whole and in proportion, as [H, W, 3] uint8."""
    pixels = scaling.adapt(images).with_bands(scaling.bands).read(row)
    return preview(resize(pixels, thumbnail_size(pixels.shape, side)), scaling, bands)


@dataclass
class MapThumbnails:
    """Keeps a small copy of each scored image's map, until the scores say which to show."""

    images: ImageDataset
    target: Target
    scaling: PixelScaling
    bands: Sequence[int] | None
    _maps: dict[int, np.ndarray] = field(default_factory=dict)

    def add(self, row: int, found: np.ndarray) -> None:
        """Keep one image's map."""
        small = nearest_resized(found, thumbnail_size(found.shape, _SIDE))
        self._maps[row] = small.astype(np.float16) if small.dtype.kind == "f" else small

    def assets(self, scored: Scored | None, calibration: Calibration) -> ReportAssets:
        """Return the pictures, and the arrays behind the figures."""
        if isinstance(self.target, Masks):
            colours = class_colours(self.target.legend)
            strips = (
                [] if scored is None else self._of_masks(self.target, 1 - scored.held_out.losses, colours)
            )
            return ReportAssets(strips, {"colours": colours})
        if scored is None:
            return ReportAssets()
        scores, y = scored.held_out.scores[:, 0], scored.held_out.y
        return ReportAssets(
            self._of_anomalies(scores, y, calibration["threshold"]), {"scores": np.column_stack([scores, y])}
        )

    def _picture(self, row: int) -> np.ndarray:
        return shown_picture(self.images, row, self.scaling, self.bands, _SIDE)

    def _of_masks(self, target: Masks, ious: np.ndarray, colours: np.ndarray) -> list[ImageRow]:
        order = np.argsort(ious, kind="stable")
        titles = {int(order[round(rank * (len(order) - 1))]): title for title, rank in _RANKS.items()}
        strips = []
        for row, title in titles.items():
            picture = self._picture(row)
            true = nearest_resized(target.indices(self.images.labels[row]), picture.shape[:2])
            pictures = np.stack(
                [picture, *(under_mask(picture, mask, colours) for mask in (true, self._maps[row]))]
            )
            heading = f"{title}: mean IoU {percent(ious[row])}"
            strips.append(
                ImageRow(
                    "masks",
                    heading,
                    pictures,
                    ["Image", "Your mask", "The model's"],
                    [self.images.paths[row]],
                )
            )
        return strips

    def _of_anomalies(self, scores: np.ndarray, y: np.ndarray, threshold: float) -> list[ImageRow]:
        order = np.argsort(-scores, kind="stable")
        found = order[(y[order] == 1) & (scores[order] > 1)]
        sections = {
            "found": found[np.unique(np.linspace(0, len(found) - 1, _OF_EACH_KIND).astype(int))]
            if len(found)
            else found,
            "missed": order[(y[order] == 1) & (scores[order] <= 1)][::-1][:_OF_EACH_KIND],
            "good": order[y[order] == 0][:_OF_EACH_KIND],
        }
        return self._heated(sections, scores, threshold)

    def most_doubted(self, scores: np.ndarray, calibration: Calibration) -> list[ImageRow]:
        """Return the good training images with the highest scores, if their maps were kept here."""
        rows = np.argsort(-scores, kind="stable")[:_OF_EACH_KIND]
        return self._heated({"training": rows}, scores, calibration["threshold"]) if self._maps else []

    def _heated(
        self, sections: Mapping[str, np.ndarray], scores: np.ndarray, threshold: float
    ) -> list[ImageRow]:
        strips = []
        for section, rows in sections.items():
            for row in rows.tolist():
                picture = self._picture(row)
                heated = under_heat(picture, anomaly_levels(self._maps[row].astype(np.float32), threshold))
                heading = f"{self.images.labels[row] or 'good'}, score {scores[row]:.2f}"
                strips.append(
                    ImageRow(
                        section,
                        heading,
                        np.stack([picture, heated]),
                        ["Image", "Heat map"],
                        [self.images.paths[row]],
                    )
                )
        return strips

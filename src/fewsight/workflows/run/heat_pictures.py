"""The heat maps of a model on pooled features, as the report shows them."""

from collections.abc import Sequence

import numpy as np

from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.predictor.heat_maps import has_heat_maps, heat_maps
from fewsight.predictor.predictor import Predictor
from fewsight.reporting.assets import ImageRow
from fewsight.reporting.overlays import nearest_resized, under_heat
from fewsight.reporting.tables import number
from fewsight.workflows.run.patches.pictures import shown_picture

_SHOWN = 5
_SIDE = 200


def heat_pictures(
    predictor: Predictor, scored: ImageDataset, scaling: PixelScaling, bands: Sequence[int] | None
) -> list[ImageRow]:
    """Return a few random images, of different strata where there are several, each with its heat map."""
    if not has_heat_maps(predictor):
        return []
    shuffled = scored.sample(len(scored))
    strata = predictor.target.strata(shuffled.y(predictor.target))
    ranks = np.array([np.count_nonzero(strata[:row] == own) for row, own in enumerate(strata[:1000])])
    images = shuffled.subset(np.argsort(ranks, kind="stable")[:_SHOWN])
    features, scores = predictor.outputs(images)
    answers = predictor.target.predicted_labels(
        predictor.target.decision_scores(scores, predictor.rule.calibration)
    )
    strips = []
    for row, levels in enumerate(heat_maps(predictor, images, features)):
        picture = shown_picture(images, row, scaling, bands, _SIDE)
        pictures = np.stack([picture, under_heat(picture, nearest_resized(levels, picture.shape[:2]))])
        answer = number(answers[row]) if isinstance(answers[row], float) else answers[row] or "none"
        title = f"Labelled {images.labels[row]}, answered {answer}"
        strips.append(ImageRow("heat", title, pictures, ["Image", "Heat map"], [images.paths[row]]))
    return strips

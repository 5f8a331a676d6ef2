"""``evaluate --model``: stored predictors, scored as they are."""

from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.loading import Data, load_data
from fewsight.data.stored_features import names_features
from fewsight.data.structure import Structure
from fewsight.evaluation.stored_models import ModelScores
from fewsight.predictor.checking import check_models
from fewsight.predictor.predictor import Predictor
from fewsight.predictor.storage import Opening


def refuse_options(options: Mapping[str, Any]) -> None:
    """Refuse those of these options that were given, as they say how to fit a probe."""
    given = [name for name, value in options.items() if value]
    if given:
        raise FewsightError(
            f"--model scores a stored model as it is, on the images of DATA that are new to it. Leave out "
            f"{' and '.join(given)}."
        )


def score_stored(
    data: Data,
    model: str | Path | Sequence[str | Path],
    structure: Structure,
    encoding: str | None,
    opening: Opening,
) -> ModelScores:
    """Return the scores of the predictors in these folders, and their paired differences."""
    names = list(dict.fromkeys(map(str, [model] if isinstance(model, str | Path) else model)))
    is_features = isinstance(data, FeatureDataset) or names_features(data)
    with collect_notices() as notices:
        predictors = [Predictor.open(name, opening._replace(for_features=is_features)) for name in names]
        usual = reduce(Structure.over, [predictor.usual_structure for predictor in predictors])
        if len({predictor.usual_structure.z or "max" for predictor in predictors}) > 1:
            raise FewsightError("These models were made with different --z. Evaluate each by itself.")
        images = load_data(
            data,
            structure,
            encoding=encoding,
            usual=usual,
            takes_patch_tasks=predictors[0].target.reads_patches,
            legend=predictors[0].legend,
        )
        if isinstance(images, FeatureDataset) and not is_features:
            predictors = [Predictor.open(name, opening._replace(for_features=True)) for name in names]
        for predictor in predictors:
            predictor.check_use(images)
        scores = check_models(predictors, images)
    return scores.model_copy(update={"notices": notices})

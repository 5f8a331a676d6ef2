"""``evaluate --model``: stored predictors, scored as they are."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices
from fewsight.core.run_folder import RunFolder
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.loading import Data, GroupColumns, load_data
from fewsight.evaluation.stored_models import ModelScores
from fewsight.predictor.checking import check_models
from fewsight.predictor.predictor import Predictor
from fewsight.predictor.storage import Opening, stored_group_columns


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
    group: GroupColumns,
    encoding: str | None,
    opening: Opening,
) -> ModelScores:
    """Return the scores of the predictors in these folders, and their paired differences."""
    names = list(dict.fromkeys(map(str, [model] if isinstance(model, str | Path) else model)))
    usual_groups = [title for name in names for title in stored_group_columns(RunFolder.open(name).path)]
    with collect_notices() as notices:
        images = load_data(data, group=group, encoding=encoding, usual_groups=usual_groups)
        opening = opening._replace(for_features=isinstance(images, FeatureDataset))
        predictors = [Predictor.open(name, opening) for name in names]
        for predictor in predictors:
            predictor.check_use(images)
        scores = check_models(predictors, images)
    return scores.model_copy(update={"notices": notices})

"""From an ``[[evaluate]]`` table to a scoring that is known to work."""

from collections import Counter
from typing import Any

import numpy as np

from fewsight.core.config import build_config, identity
from fewsight.core.errors import FewsightError
from fewsight.data import splits_0_1
from fewsight.evaluation.scoring import checked_fractions, checked_protocols
from fewsight.evaluation.settings import ProbeConfig
from fewsight.training.recipe import Recipe
from fewsight.workflows.study.cells import Scoring, digest
from fewsight.workflows.study.sources import Sources, noting_missing
from fewsight.workflows.study.spec import CellOptions, Evaluation


def plan_scoring(
    sources: Sources,
    evaluation: Evaluation,
    options: CellOptions,
    recipe: Recipe,
    settings: dict[str, Any],
    validates: bool,
    seen: np.ndarray,
    missing: list[str],
) -> Scoring:
    """Plan one evaluation of a cell whose encoder will have been trained on the ``seen`` digests."""
    suite, data = None, []
    with noting_missing(missing):
        suite = sources.suite(evaluation)
        for split in sources.scored_splits(evaluation, options):
            if not len(split.test):
                raise FewsightError(
                    f"{split.pool.name} has too few labels to score on. Name labelled data in [[evaluate]]."
                )
            data += [
                split.test.name,
                *(part.fingerprint() for part in (split.train, split.validation, split.test)),
            ]
            is_unseen = split.is_unseen(seen)
            if not is_unseen.any():
                raise FewsightError(
                    f"The encoder is trained on every image of {split.test.name}, or on its copies or group "
                    "mates, so any score would be a leak. Name other images in [[evaluate]]."
                )
            # Release 0.1.0 scored these images too, so its scores must not be taken for this one's.
            if splits_0_1.in_force() and not is_unseen.all():
                data.append("unseen images only")
    protocols = evaluation.protocol or [suite[0].protocol if suite else recipe.method_type.judged_by]
    checked_protocols([name for name in protocols if name != "head"])
    if "head" in protocols and (
        options.encoder or evaluation.data or suite or not recipe.method_type.needs_labels
    ):
        raise FewsightError("The protocol head scores a supervised cell on its own data. Use knn or linear.")
    layers = [
        {**suite[0].settings} if suite else {},
        {key: value for key, value in settings.items() if key.startswith("probe.")},
    ]
    probe = build_config(
        ProbeConfig,
        *({key.removeprefix("probe."): value for key, value in layer.items()} for layer in layers),
        evaluation.probe,
    )
    whole = {
        "protocol": tuple(protocols),
        "probe": probe.model_dump(mode="json", exclude_defaults=True, exclude={"diversity"}),
    }
    evaluation = evaluation.model_copy(
        update=whole | {"label_fractions": tuple(checked_fractions(evaluation.label_fractions))}
    )
    key = digest([identity(evaluation, {"data", "test", "suite"}), data, validates])
    return Scoring(key=key, evaluation=evaluation, validates=validates)


def check_told_apart(sources: Sources, scorings: list[Scoring], options: CellOptions) -> None:
    """Scores that the table cannot tell apart would be averaged as if they were seeds."""
    counts = Counter(
        (split.test.name, protocol, fraction)
        for each in (scoring.evaluation for scoring in scorings)
        for split in sources.scored_splits(each, options)
        for protocol in each.protocol
        for fraction in each.label_fractions
    )
    if repeated := [key for key, count in counts.items() if count > 1]:
        name, protocol, _ = repeated[0]
        raise FewsightError(
            f"Two [[evaluate]] tables score a set named {name} by {protocol}. Drop one, rename a folder, "
            "or make their difference an axis."
        )

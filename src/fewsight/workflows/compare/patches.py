"""``compare`` on masks or anomalies, whose labels cannot be shuffled among the images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError
from fewsight.data.dataset import Dataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.evaluation.rows import paired_differences
from fewsight.evaluation.seen_images import seen_by, was_seen
from fewsight.evaluation.splitting import split_data
from fewsight.stats.estimates import corrected_for_selection
from fewsight.workflows.compare.result import Choice, CompareResult, EncoderFacts
from fewsight.workflows.patch_models.fitting import PROTOCOL
from fewsight.workflows.patch_models.ranking import rank_encoders, task_of


def compare_patch_models(
    data: Dataset,
    specs: Sequence[str],
    fit: str | None,
    bands: Sequence[int] | None,
    precision: str,
    seed: int,
    device: str,
) -> CompareResult:
    """Rank the encoders on the training labels, each image of which is scored without its group."""
    if not isinstance(data, ImageDataset):
        raise FewsightError(f"{data.name} holds pooled features, and {data.target_kind} needs the images.")
    is_fair = np.array([split != "test" for split in data.splits]) & ~was_seen(data, seen_by(specs, [data]))
    if not is_fair.any():
        raise FewsightError(
            f"{data.name} has no training images that are new to the encoders. Use fewsight evaluate."
        )
    training = data.subset(np.flatnonzero(is_fair))
    training = replace(training, splits=[None] * len(training))
    task = task_of(split_data(training, None, None, 0.0, seed, few_labels=len(training)), seed)
    ranking = rank_encoders(task, specs, fit, bands, precision, resolve_device(device))

    entrants = ranking.scored[: len(ranking.encoders)]
    estimates = [each.held_out.estimate() for each in entrants]
    winner = int(np.argmax([each.value for each in estimates]))
    best = entrants[winner]
    row = best.row(best.held_out.metric, corrected_for_selection(estimates, estimates, winner).interval())
    directions = {
        each.encoder: paired_differences(best, each)[0].direction for each in entrants if each is not best
    }
    alike = [name for name, direction in directions.items() if direction != "better"]
    sentences = [
        ranking.sentence(best, row),
        "That allows for its having been picked." * (len(entrants) > 1),
        f"These data cannot tell it from {', '.join(alike)}." * bool(alike),
        f"The test split of {data.name} is left out, so that nothing is chosen on it."
        * ("test" in data.splits),
    ]
    return CompareResult(
        summary=" ".join(filter(None, sentences)),
        results=ranking.rows,
        differences=ranking.differences,
        skipped=list(data.skipped),
        dataset=data.name,
        task=task.target.kind,
        images=len(task.scored),
        classes={},
        units=len(np.unique(best.held_out.groups)),
        scheme=f"{len(task.folds)}-fold cross-validation" if task.folds else "leaving each group out",
        majority_rate=row.baseline or 0.0,
        permutations={},
        p_floor={},
        verdict="untested",
        chosen=Choice(
            encoder=best.encoder,
            probe=PROTOCOL,
            results=[row],
            indistinguishable=alike,
            behind=[name for name in directions if name not in alike],
        ),
        encoders=[
            EncoderFacts(
                name=name,
                features=each.width,
                parameters=each.parameter_count,
                fit=each.preprocessing.fit,
                size=each.preprocessing.size,
                precision=each.precision,
            )
            for name, each in ranking.encoders.items()
        ],
        unavailable=ranking.unavailable,
    )

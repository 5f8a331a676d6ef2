"""Several encoders side by side on masks or anomalies, for ``evaluate`` and ``compare``."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fewsight.core.errors import FewsightError
from fewsight.core.results import Difference, ResultRow, Skipped
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import concatenate
from fewsight.encoders.base import DEFAULT_MODELS
from fewsight.encoders.baselines import PixelEncoder
from fewsight.encoders.loading import load_each
from fewsight.encoders.patches import PatchEncoder
from fewsight.evaluation.rows import Scored, paired_differences, result_rows
from fewsight.evaluation.splitting import Split
from fewsight.reporting.tables import VERSUS, difference_unit, interval, metric_name, shown, shown_difference
from fewsight.targets.anomalies import Anomalies
from fewsight.workflows.patch_models.encoders import (
    USUAL_ENLARGEMENT,
    PatchSource,
    checked_patch_fit,
    quickest_precision,
)
from fewsight.workflows.patch_models.fitting import PatchTask

_USUAL_MODELS = 2


class PatchRanking(NamedTuple):
    """The predictions of each encoder, and then of the baselines that are not among them."""

    task: PatchTask
    encoders: dict[str, PatchEncoder]
    scored: list[Scored]
    unavailable: list[Skipped]

    @property
    def rows(self) -> list[ResultRow]:
        """Every score."""
        return [row for each in self.scored for row in self.task.rows(each)]

    @property
    def differences(self) -> list[Difference]:
        """Each encoder minus every later one, and minus the baselines."""
        return [
            row
            for place, each in enumerate(self.scored[: len(self.encoders)])
            for reference in self.scored[place + 1 :]
            for row in paired_differences(each, reference)
        ]

    def sentence(self, best: Scored, row: ResultRow | None = None) -> str:
        """Give one encoder's score, beside the strongest baseline's."""
        row = row or result_rows(best)[0]
        text = (
            f"{best.encoder} scores {metric_name(row.metric)} {shown(row, row.value)} on {row.n:,} images "
            f"(95% interval {interval(row)}; {best.held_out.metric.baseline_is} scores "
            f"{shown(row, row.baseline)})."
        )
        baselines = [
            each
            for each in self.scored
            if each is not best
            and (each.encoder not in self.encoders or self.encoders[each.encoder].is_baseline)
        ]
        if not baselines:
            return text
        rival = max(baselines, key=lambda each: each.held_out.value())
        (gap,) = paired_differences(best, rival)
        return (
            f"{text} That {VERSUS[gap.direction]} the strongest baseline, {rival.encoder}: "
            f"{shown_difference(gap, gap.value)}{difference_unit(gap)} ({interval(gap)})."
        )


def task_of(split: Split[ImageDataset], seed: int) -> PatchTask:
    """Return the task in which every labelled training image is learned from, in an order set by content."""
    train = concatenate([split.train, split.validation]) if len(split.validation) else split.train
    return PatchTask(train.sample(len(train)), split.test, split.target, seed)


def rank_encoders(
    task: PatchTask,
    specs: Sequence[str],
    fit: str | None,
    bands: Sequence[int] | None,
    precision: str,
    device: torch.device,
) -> PatchRanking:
    """Fit the task's head on each encoder by itself, at twice its usual size."""
    chosen_fit = checked_patch_fit(fit)
    if not len(task.scored) or not task.target.metrics[0].images_in(task.scored.y(task.target)):
        lack = (
            "good images and defects"
            if isinstance(task.target, Anomalies)
            else "masks of two or more separate images"
        )
        raise FewsightError(f"{task.train.name} has too few labels to score encoders: that takes {lack}.")

    def load(spec: str) -> PatchEncoder:
        source = PatchSource.load(
            [spec] * (spec != PixelEncoder.name), task.train, chosen_fit, bands, device, task.seed
        )
        encoder = source.encoder(source.size_at(USUAL_ENLARGEMENT))
        return encoder.with_precision(quickest_precision(encoder, precision, task.train))

    encoders, unavailable = load_each(specs or DEFAULT_MODELS[:_USUAL_MODELS], load)
    everything = encoders | (
        {} if PixelEncoder.name in encoders else {PixelEncoder.name: load(PixelEncoder.name)}
    )
    scored = [task.fit(encoder, name).scored for name, encoder in everything.items()]
    return PatchRanking(task, encoders, list(filter(None, [*scored, task.by_file_properties()])), unavailable)

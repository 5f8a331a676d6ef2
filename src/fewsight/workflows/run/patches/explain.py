"""A run on masks or anomalies as a result, with its findings in words."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from fewsight.core.messages import counted, examples, notify
from fewsight.core.results import ResultRow, Skipped
from fewsight.evaluation.confounds import BY_FILES
from fewsight.evaluation.file_baseline import FileEncoder
from fewsight.evaluation.patch_scores import alarms_in_words, class_overlaps, defects_found, weak_overlaps
from fewsight.evaluation.rows import Scored, paired_differences, result_rows
from fewsight.reporting.tables import VERSUS, interval, metric_name, shown
from fewsight.targets.anomalies import Anomalies
from fewsight.workflows.patch_models.fitting import PatchFit, PatchTask
from fewsight.workflows.pretrain.verdict import Standing, cautions, score_of
from fewsight.workflows.run.patches.effort import Effort
from fewsight.workflows.run.result import (
    CROSS_VALIDATED_IMAGES,
    TEST_IMAGES,
    BaselineToBeat,
    CandidateRow,
    RunResult,
    Update,
)

_SHRUNK_TOO_FAR = 2.0
_LEFT_OUT_IMAGES = "images that it did not learn from"


@dataclass(frozen=True)
class PatchFindings:
    """What was fitted, and how it and its baselines score."""

    task: PatchTask
    fitted: PatchFit
    baselines: list[Scored]
    effort: Effort
    seconds: float
    is_shrunk: bool
    """Whether the budget made the input smaller than usual."""

    @cached_property
    def rows(self) -> list[ResultRow]:
        """The stored model's scores, the headline first."""
        return [] if self.fitted.scored is None else self.task.rows(self.fitted.scored)

    @cached_property
    def standing(self) -> Standing | None:
        """How it stands to the strongest baseline, if the headline metric can be had."""
        if self.fitted.scored is None or not self.baselines or not self._has_headline:
            return None
        return Standing.of(self.fitted.scored, self.baselines)

    @property
    def _has_headline(self) -> bool:
        return bool(self.rows) and self.rows[0].metric == self.task.target.metrics[0].name

    @property
    def scored_on(self) -> str:
        """What the scores come from. It follows a number."""
        if not self.task.scores_training_images:
            return TEST_IMAGES
        return CROSS_VALIDATED_IMAGES if self.task.folds else _LEFT_OUT_IMAGES

    @cached_property
    def caution(self) -> str | None:
        """Set where the files' properties tell the defects, and the model does not clearly do better."""
        for baseline in self.baselines if self._has_headline else []:
            if baseline.encoder == FileEncoder.name and result_rows(baseline)[0].beats_baseline:
                assert self.fitted.scored is not None
                if paired_differences(self.fitted.scored, baseline)[0].direction != "better":
                    return BY_FILES
        return None

    @property
    def lasting_caution(self) -> str | None:
        """What every use of the model repeats."""
        target = self.task.target
        sentences = [
            self.caution,
            "Do not rely on this model: it was not shown to beat its baselines." * self._is_doubtful,
            isinstance(target, Anomalies) and target.limit_in_words(self.fitted.calibration),
        ]
        return " ".join(each for each in sentences if each) or None

    @property
    def _is_doubtful(self) -> bool:
        is_behind = self.standing is not None and self.standing.direction == "worse"
        return is_behind or (self._has_headline and not self.rows[0].beats_baseline)

    def result(
        self, folder: Path, skipped: list[Skipped], commands: tuple[str, str], update: Update | None
    ) -> RunResult:
        """Return what the run stores."""
        task = self.task
        scored = self.fitted.scored
        encoder = self.fitted.mapper.encoder
        baselines = self.baselines if self._has_headline else []
        overlaps = [] if scored is None else class_overlaps(scored.held_out, scored.encoder)
        self._notify_of_classes()
        standing = self.standing
        rival = None
        if standing is not None:
            rival = BaselineToBeat(
                encoder=standing.rival.encoder,
                value=standing.rival.held_out.value(),
                direction=standing.direction,
            )
        winner = f"{encoder.name} at {encoder.preprocessing.size[0]}×{encoder.preprocessing.size[1]} px"
        candidate = CandidateRow(
            name=winner,
            kind="frozen" if encoder.networks else "pixels",
            outcome="chosen",
            parameters=encoder.parameter_count,
            size=max(encoder.preprocessing.size),
            images_per_second=1 / self.effort.seconds_an_image,
            seconds=self.seconds,
            outside_weights=list(encoder.pretrained_sources),
            metric=task.target.metrics[0].name,
        )
        sentences = [
            "" if update is None else f"{update.summary}\n",
            self.caution or "",
            self._opening(winner),
            *self._scores_in_words(),
            *weak_overlaps(overlaps),
            *(cautions(self.rows[0], task.target, self.scored_on) if self._has_headline else []),
        ]
        return RunResult(
            summary=" ".join(filter(None, sentences)).replace("\n ", "\n"),
            update=update,
            results=[*self.rows, *(row for each in baselines for row in task.rows(each))],
            differences=[row for each in baselines if scored for row in paired_differences(scored, each)],
            skipped=skipped,
            out=str(folder),
            method=candidate.kind,
            chosen=f"{winner}, frozen, under {self.fitted.note}.",
            parameters=encoder.parameter_count,
            steps=0,
            images=0,
            seconds=0,
            task=task.target.kind,
            classes=list(task.target.names),
            effective_rank={},
            width=encoder.width,
            view=encoder.view,
            saliency="",
            command=commands[0],
            exact_command=commands[1],
            winner=winner,
            precision=encoder.precision,
            reason="Nothing was chosen by the labels: the budget set the size at which the images are seen.",
            candidates=[candidate],
            outside_weights=list(encoder.pretrained_sources),
            outlook=self._outlook(),
            cross_validation=[],
            cross_validation_summary="",
            scored_on=self.scored_on,
            strongest_baseline=rival,
            recalls=[] if scored is None else defects_found(scored.held_out, task.scored.labels),
            class_ious=overlaps,
            threshold=self._threshold_in_words(),
            can_export=True,
            caution=self.caution,
        )

    def _opening(self, winner: str) -> str:
        if self.caution or self._is_doubtful:
            return f"Do not rely on this model, {winner}, yet."
        return f"Use {winner}, frozen." if self._has_headline else f"The model is {winner}, frozen."

    def _scores_in_words(self) -> list[str]:
        sentences = []
        target = self.task.target
        if self._has_headline:
            own = self.rows[0]
            sentences.append(
                f"Its {metric_name(own.metric)} is {shown(own, own.value)} on {own.n:,} {self.scored_on} "
                f"(95% interval {interval(own)}; {target.metrics[0].baseline_is} scores "
                f"{shown(own, own.baseline)})."
            )
        elif not isinstance(target, Anomalies):
            sentences.append(
                "All its masks are of one picture or group, so how good it is is not known. Paint masks of "
                "other images."
            )
        elif not self.task.test.y(target).any():
            sentences.append(
                "No defect is labelled, so how many it finds is not known. Give a few with --test."
            )
        if standing := self.standing:
            sentences.append(
                f"That {VERSUS[standing.direction]} the strongest baseline, the same head on "
                f"{standing.rival_name}, which scores {score_of(standing.rival)}: {standing.margin}."
            )
        return [*sentences, *alarms_in_words(self.rows), self._threshold_in_words()]

    def _threshold_in_words(self) -> str:
        target = self.task.target
        if not isinstance(target, Anomalies):
            return ""
        return target.limit_in_words(self.fitted.calibration) or (
            f"Its threshold was set on {counted(len(self.task.train), 'good image')}, each held out in turn, "
            f"to flag at most {100 * target.false_alarms:g}% of new good images on average."
            + " They are taken to show different parts."
            * (not any(self.task.train.groups))
        )

    def _notify_of_classes(self) -> None:
        task = self.task
        if isinstance(task.target, Anomalies):
            return
        names = np.array(task.target.names)
        learned = np.count_nonzero(task.train.y(task.target), axis=0)
        is_scored = task.scored.y(task.target).any(axis=0)
        if (learned == 0).any():
            notify(
                "No training mask has these classes, so the model never paints them",
                kind="classes in no training mask",
                examples=names[learned == 0].tolist(),
            )
        if len(task.scored) and ((learned > 0) & ~is_scored).any():
            notify(
                "The scores do not cover the classes that no scored mask has",
                kind="classes that the scores do not cover",
                examples=names[(learned > 0) & ~is_scored].tolist(),
            )
        if task.folds and (learned == 1).any():
            notify(
                "Only one mask has each of these classes, so cross-validation scores it as never found: "
                f"{examples(names[learned == 1].tolist())}. Paint it in more images.",
                kind="classes with one label",
            )

    def _outlook(self) -> list[str]:
        encoder = self.fitted.mapper.encoder
        lines = ["A larger budget would show the model finer detail."] * self.is_shrunk
        shrinking = math.sqrt(math.prod(encoder.image_size) / math.prod(self.effort.size))
        if encoder.preprocessing.fit != "windows" and shrinking > _SHRUNK_TOO_FAR:
            lines.append(
                f"The images are shrunk {shrinking:.1f} times. For what is only a few pixels wide, --fit "
                "windows sees them at their own scale, and takes longer."
            )
        return lines

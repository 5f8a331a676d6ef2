"""Every encoder under every probe: scores, permutation tests and the pick of a winner."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fewsight.core.messages import progress
from fewsight.core.seeds import derive_seed
from fewsight.core.threads import worker_count
from fewsight.data import splits_0_1
from fewsight.data.folds import Scheme, folds_of, groups_per_class
from fewsight.evaluation.cross_validation import CrossValidation, Representation
from fewsight.evaluation.task import Task
from fewsight.heads.settings import LINEAR_PROBES, PROBES, ProbeSettings
from fewsight.stats import permutation
from fewsight.stats.metrics import macro_auc
from fewsight.stats.score_intervals import Estimate
from fewsight.stats.selection import corrected_for_selection

STOP_AFTER = 10
"""A tree probe's test stops once this many shuffles have matched the real labels."""
_SCORES_AT_ONCE = 20_000_000


@dataclass(frozen=True)
class Trial:
    """One encoder under one probe."""

    encoder: str
    validation: CrossValidation
    scores: np.ndarray
    """[R, n, C] held out."""
    estimates: dict[str, Estimate]
    statistic: float
    """The AUC that is tested: that of the first repeat."""
    null: np.ndarray = field(default_factory=lambda: np.empty(0))
    p: float | None = None
    p_adjusted: float | None = None

    @property
    def probe(self) -> str:
        return self.validation.probe


@dataclass(frozen=True)
class Comparison:
    task: Task
    scheme: Scheme
    settings: ProbeSettings = field(default_factory=ProbeSettings)

    def trials(self, encoders: Mapping[str, Representation], permutations: Mapping[str, int]) -> list[Trial]:
        """``permutations`` names the probes, with the number of shuffles for each; 0 is no test."""
        shuffles = self._shuffles(max(permutations.values()))
        trials = []
        for name, representation in encoders.items():
            for probe, count in permutations.items():
                trial = self._scored(name, CrossValidation(probe, representation, self.task, self.settings))
                test = self._tested_at_once if probe in LINEAR_PROBES else self._tested_in_turn
                trials.append(test(trial, shuffles[:count]) if count else trial)
        return _adjusted(trials)

    def _shuffles(self, count: int) -> np.ndarray:
        """Return [count, n] shuffled labels, drawn unit by unit so that the order of the rows has no say."""
        task = self.task
        copies = np.arange(len(task.groups)) if task.copies is None else task.copies
        rows = np.arange(len(task.groups)) if splits_0_1.in_force() else np.lexsort((copies, task.groups))
        strata = None if self.scheme.leaves_one_out else self.scheme.assignments[0][rows]
        shuffles = permutation.shuffled_labels(
            task.labels[rows], task.groups[rows], count, task.seed, strata, copies[rows]
        )
        return shuffles[:, np.argsort(rows)]

    def _scored(self, encoder: str, validation: CrossValidation) -> Trial:
        scores = np.stack([validation.scores(folds_of(assignment)) for assignment in self.scheme.assignments])
        statistic = float(macro_auc(scores[:1], self.task.labels[None], self.task.scorable)[0])
        return Trial(encoder, validation, scores, self.task.estimates(scores), statistic)

    def _tested_at_once(self, trial: Trial, shuffles: np.ndarray) -> Trial:
        folds, null = folds_of(self.scheme.assignments[0]), []
        parts = min(len(shuffles), 1 + shuffles.size * self.task.classes // _SCORES_AT_ONCE)
        title = f"Shuffling labels: {trial.encoder}, {trial.probe}"
        with progress(title, len(shuffles) * len(folds)) as advance:
            for part in np.array_split(shuffles, parts):
                scores = trial.validation.linear_scores(folds, part, advance)
                null.append(macro_auc(scores, part, self.task.scorable))
        aucs = np.concatenate(null)
        return replace(trial, null=aucs, p=permutation.p_value(trial.statistic, aucs))

    def _tested_in_turn(self, trial: Trial, shuffles: np.ndarray) -> Trial:
        folds, null = folds_of(self.scheme.assignments[0]), np.empty(0)
        jobs = [(trial.validation, folds, labels) for labels in shuffles]
        solved = _in_processes(
            f"Shuffling labels: {trial.encoder}, {trial.probe}", CrossValidation.scores, jobs
        )
        for scores, labels in zip(solved, shuffles, strict=True):
            null = np.append(null, macro_auc(scores[None], labels[None], self.task.scorable))
            if used := permutation.stopping_point(trial.statistic, null, STOP_AFTER):
                return replace(trial, null=null, p=STOP_AFTER / used)
        return replace(trial, null=null, p=permutation.p_value(trial.statistic, null))

    def auc_within_folds(self, trial: Trial) -> Estimate:
        """AUC over pairs judged by the same model, which is free of the pooled AUC's downward bias."""
        if not self.scheme.leaves_one_out:
            return self.task.auc(trial.scores, self.scheme.assignments)
        task = self.task
        folds = min(5, int(groups_per_class(task.labels, task.groups)[task.scorable].min()))
        assignments = Scheme.stratified(task.labels, task.groups, folds, 3, task.seed).assignments
        return task.auc(
            np.stack([trial.validation.scores(folds_of(row)) for row in assignments]), assignments
        )

    def noise_scores(
        self, draw: Callable[[int], np.ndarray], draws: int, probe: str
    ) -> dict[str, np.ndarray]:
        """Each metric for each of many draws of meaningless features, made by ``draw(seed)``."""
        folds, values = folds_of(self.scheme.assignments[0]), []
        validations = [
            CrossValidation(
                probe,
                Representation(draw(derive_seed(self.task.seed, "noise", index))),
                self.task,
                self.settings,
            )
            for index in range(draws)
        ]
        jobs = [(validation, folds) for validation in validations]
        for scores in _in_processes(
            f"Scoring noise: {probe}", CrossValidation.scores, jobs, probe not in LINEAR_PROBES
        ):
            values.append(
                {name: estimate.value for name, estimate in self.task.estimates(scores[None]).items()}
            )
        return {name: np.array([row[name] for row in values]) for name in values[0]}


def _in_processes(
    title: str, work: Callable[..., np.ndarray], jobs: Sequence[tuple[object, ...]], worthwhile: bool = True
) -> Iterator[np.ndarray]:
    """``work(*job)`` in order, a few at a time so that the caller can stop early.

    Small tree fits spend their time in Python, so threads would not help.
    """
    from joblib import Parallel, delayed

    workers = worker_count() if worthwhile else 1
    with progress(title, len(jobs)) as advance:
        for start in range(0, len(jobs), workers):
            batch = jobs[start : start + workers]
            yield from Parallel(n_jobs=workers)(delayed(work)(*job) for job in batch)
            advance(len(batch))


def _adjusted(trials: list[Trial]) -> list[Trial]:
    """One correction over the whole table.

    Linear trials share all their permutations and get the step-down maximum. Tree trials may have
    stopped early and get Holm's. The two families split the error rate in proportion to their size.
    """
    tested = [index for index, trial in enumerate(trials) if trial.p is not None]
    adjusted = list(trials)
    for linear in (True, False):
        family = {
            index: trials[index] for index in tested if (trials[index].probe in LINEAR_PROBES) == linear
        }
        if not family:
            continue
        members = family.values()
        raw = np.array([trial.p for trial in members])
        within = (
            permutation.step_down_max(
                np.array([t.statistic for t in members]), np.stack([t.null for t in members])
            )
            if linear
            else permutation.holm(raw)
        )
        for index, p in zip(family, np.maximum(raw, within * len(tested) / len(family)), strict=True):
            adjusted[index] = replace(trials[index], p_adjusted=min(1.0, float(p)))
    return adjusted


def adjusted_floors(permutations: Mapping[str, int], encoders: int) -> dict[str, float]:
    """The smallest adjusted p that each tested probe can give."""
    tested = {probe: count for probe, count in permutations.items() if count and encoders}
    linear = sum(probe in LINEAR_PROBES for probe in tested)
    return {
        probe: len(tested) * (1 / linear if probe in LINEAR_PROBES else encoders) / (1 + count)
        for probe, count in tested.items()
    }


def pick_winner(trials: Sequence[Trial]) -> tuple[Trial, dict[str, Estimate]]:
    """The trial with the highest AUC, and its scores corrected for having been picked.

    Ties go to the better balanced accuracy, then to the simpler probe.
    """

    def merit(index: int) -> tuple[float, float, int]:
        auc, balanced = (
            round(trials[index].estimates[name].value, 9) for name in ("auc", "balanced_accuracy")
        )
        return auc, balanced, -PROBES.index(trials[index].probe)

    ranked = [trials[index] for index in sorted(range(len(trials)), key=merit, reverse=True)]
    criteria = [trial.estimates["auc"] for trial in ranked]
    return ranked[0], {
        name: corrected_for_selection(criteria, [trial.estimates[name] for trial in ranked], 0)
        for name in ranked[0].estimates
    }

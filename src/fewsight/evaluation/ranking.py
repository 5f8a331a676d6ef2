"""Ranking encoders on a few labelled images: cross-validation, permutation tests and the pick of a winner.

Everything that learns from data is fitted on a fold's training rows. For classes the criterion is the AUC.
``amount_comparison.py`` has what differs for the other targets.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Literal, NamedTuple, Self

import numpy as np

from fewsight.core.messages import progress
from fewsight.core.results import LEVEL, Difference, ResultRow
from fewsight.core.seeds import derive_seed
from fewsight.core.threads import worker_count
from fewsight.data import splits_0_1
from fewsight.data.dataset import Dataset, joined_by
from fewsight.data.folds import Fold, Scheme, folds_of, groups_per_class, suits_leave_one_out
from fewsight.data.splits import group_keys
from fewsight.evaluation.group_scores import by_group
from fewsight.evaluation.held_out import HeldOut, cross_validate
from fewsight.evaluation.rows import Scored, paired_differences, result_rows
from fewsight.heads.base import Head, LabelledFeatures
from fewsight.heads.batched.heads import LeastSquaresHead
from fewsight.heads.registry import make_head
from fewsight.heads.transforms import TransformedHead
from fewsight.stats import permutation
from fewsight.stats.classification import (
    CHANCE_AUC,
    Accuracy,
    BalancedAccuracy,
    MacroAuc,
    MacroF1,
    WeightedKappa,
)
from fewsight.stats.estimates import Estimate, corrected_for_selection
from fewsight.stats.intervals import prediction_interval
from fewsight.stats.metric import Metric
from fewsight.targets.base import Target
from fewsight.targets.classes import Classes

Verdict = Literal["signal", "confounded", "no signal", "too few", "untested"]

STOP_AFTER = 10
"""A test that fits one shuffle at a time stops once this many have matched the real labels."""
_MOST_SCORES_TO_REFIT = 5000
"""Images × classes, beyond which the linear probes are tested through least squares."""
_SCORES_AT_ONCE = 5_000_000
_DEFAULT_FOLDS = 5
_USEFUL_AUC = 0.65


class Entrant(NamedTuple):
    """One encoder's features under one head."""

    encoder: str
    head: Head
    """Unfitted, and behind any transform that the features need."""
    features: np.ndarray
    permutations: int = 0
    """How many shuffles of the labels to test it against."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Compared(Scored):
    """An entrant's cross-validated predictions and its permutation test. ``protocol`` is its head's kind."""

    entrant: Entrant
    statistic: float
    """The AUC that is tested: that of the first repeat, under least squares if the set is large."""
    null: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The AUC for each shuffle."""
    p: float | None = None
    p_adjusted: float | None = None


@dataclass(frozen=True, eq=False)
class Comparison:
    """Labelled images, and how they are cross-validated."""

    dataset: str
    y: np.ndarray
    """[n], with every class present."""
    groups: np.ndarray
    target: Target
    scheme: Scheme
    seed: int = 0
    grades: np.ndarray | None = None
    """[C] each class's place in the order of grades, if they have one."""
    copies: np.ndarray | None = None
    """[n] keys by content, which the copies of one picture share."""
    batches: np.ndarray | None = None
    """[n] keys by content. Labels are shuffled only within a batch, so its traces cannot pass for theirs."""

    @classmethod
    def of(
        cls,
        labelled: Dataset,
        seed: int,
        folds: Literal["auto", "leave-one-out"] | int = "auto",
        repeats: int = 1,
        grades: np.ndarray | None = None,
    ) -> Self:
        """Return the comparison on these images. ``auto`` leaves one group out where that is affordable."""
        y = labelled.y()
        groups = group_keys(labelled)
        batches = None
        if labelled.batch_title is not None and not labelled.splits_by_batch:
            batches = group_keys(labelled, joined_by([batch or "" for batch in labelled.batches]))
        if folds == "leave-one-out" or (folds == "auto" and cls.suits_leave_one_out(groups)):
            scheme = Scheme.leave_one_out(groups)
        else:
            # Folds that are dealt by batch, and not by label, let a shuffle range over the whole batch.
            strata = (
                labelled.target.strata(y) if batches is None else np.unique(batches, return_inverse=True)[1]
            )
            scheme = Scheme.stratified(
                strata, groups, _DEFAULT_FOLDS if folds == "auto" else folds, repeats, seed
            )
        copies = group_keys(labelled, labelled.copies())
        return cls(labelled.name, y, groups, labelled.target, scheme, seed, grades, copies, batches)

    suits_leave_one_out = staticmethod(suits_leave_one_out)

    @cached_property
    def scorable(self) -> np.ndarray:
        """[C] bool. A class that lies in one group is never in training when it is tested."""
        return groups_per_class(self.y, self.groups) > 1

    @property
    def is_scorable(self) -> np.ndarray:
        """[n] bool: whether each image's held-out prediction says anything of a model with all the labels."""
        return self.scorable[self.y]

    @property
    def can_be_scored(self) -> bool:
        """Whether enough separate images or groups differ in their labels."""
        return int(self.scorable.sum()) > 1

    @property
    def criterion(self) -> Metric:
        """The metric that encoders are ranked by."""
        return next(iter(self.metrics.values()))

    @property
    def second_metric(self) -> str:
        """The other one that differences are given in."""
        return Accuracy.name

    @property
    def main_metrics(self) -> tuple[str, str]:
        """The names of the criterion and of the second metric."""
        return self.criterion.name, self.second_metric

    @property
    def curve_metric(self) -> str:
        """The one that breaks a tie, and that the learning curve shows."""
        return BalancedAccuracy.name

    @property
    def chance(self) -> float:
        """What ignoring the images scores by the criterion."""
        return CHANCE_AUC

    @property
    def useful(self) -> float:
        """The least that would be of use. An interval that ends short of it shows that there is no signal."""
        return _USEFUL_AUC

    def is_above_chance(self, result: Compared) -> bool:
        """Tell whether a result errs on the right side, without which beating shuffles means nothing."""
        return result.held_out.estimate(self.criterion).value > self.chance

    def unbiased(self, result: Compared) -> Estimate:
        """Return the criterion without the bias that pooling the folds gives it."""
        return self.auc_within_folds(result)

    @cached_property
    def auc(self) -> MacroAuc:
        """The criterion of classes."""
        return MacroAuc(self.scorable)

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """Those that are reported, by name."""
        metrics = [self.auc, Accuracy(), BalancedAccuracy(self.scorable), MacroF1(self.scorable)]
        if self.grades is not None:
            metrics.append(WeightedKappa(self.scorable, self.grades))
        for metric in metrics:
            metric.shares_ties = not splits_0_1.in_force()
        return {metric.name: metric for metric in metrics}

    def held_out(self, entrant: Entrant, repeats: Sequence[Sequence[Fold]] | None = None) -> HeldOut:
        """Return the entrant's predictions in these repeats of folds: by default, the scheme's."""
        repeats = repeats or [folds_of(assignment) for assignment in self.scheme.assignments]
        data = LabelledFeatures(entrant.features, self.y, self.groups)
        return cross_validate(entrant.head, data, self.target, self.seed, repeats=repeats)

    def rank(self, entrants: Sequence[Entrant]) -> "Ranking":
        """Cross-validate and test one or more entrants. All are tested on the same shuffles."""
        shuffles = self._shuffles(max(entrant.permutations for entrant in entrants))
        results: list[Compared] = []
        for entrant in entrants:
            held_out = self.held_out(entrant)
            statistic = self._statistic(entrant.features, held_out)
            result = Compared(
                entrant.encoder,
                entrant.head.kind,
                self.dataset,
                held_out,
                entrant=entrant,
                statistic=statistic,
            )
            if entrant.permutations:
                result = self._tested(result, shuffles[: entrant.permutations], results)
            results.append(result)
        return Ranking(self, _with_adjusted_p(results))

    def _statistic(self, features: np.ndarray, held_out: HeldOut) -> float:
        return float(self.auc.of_labellings(held_out.scores[None], self.y[None])[0])

    @property
    def _codes(self) -> np.ndarray:
        """[n] integers that stand for the labels when they are shuffled."""
        return self.y

    @property
    def tests_by_least_squares(self) -> bool:
        """Whether the set is too large to fit a linear probe again for every shuffle."""
        return len(self.y) * len(self.scorable) > _MOST_SCORES_TO_REFIT and not splits_0_1.in_force()

    def _tested(self, result: Compared, shuffles: np.ndarray, earlier: Sequence[Compared]) -> Compared:
        """Return the result with its permutation test.

        Any statistic gives an exact test, if the real labels and the shuffles get the same one.
        """
        head = result.entrant.head
        features = result.entrant.features
        if not head.is_batched:
            return self._tested_in_turn(result, shuffles)
        if not self.tests_by_least_squares:
            return self._tested_at_once(result, head, shuffles)
        for other in earlier:
            is_alike = other.entrant.head.is_batched and other.entrant.features is features
            if is_alike and len(other.null) == len(shuffles):
                return replace(result, statistic=other.statistic, null=other.null, p=other.p)
        quick: Head = LeastSquaresHead()
        quick = replace(head, head=quick) if isinstance(head, TransformedHead) else quick
        folds = folds_of(self.scheme.assignments[0])
        scores = quick.cross_validate_labellings(features, self.y[None], self.target, folds)
        statistic = float(self.auc.of_labellings(scores, self.y[None])[0])
        return self._tested_at_once(replace(result, statistic=statistic), quick, shuffles)

    def _shuffles(self, count: int) -> np.ndarray:
        """Return [count, n] shuffled labels, drawn group by group so that the rows' order has no say."""
        every_row = np.arange(len(self.y))
        copies = every_row if self.copies is None else self.copies
        rows = every_row if splits_0_1.in_force() else np.lexsort((copies, self.groups))
        strata = None if self.scheme.leaves_one_out else self.scheme.assignments[0][rows]
        if self.batches is not None:
            strata = self.batches[rows]
        shuffles = permutation.shuffled_labels(
            self._codes[rows], self.groups[rows], count, self.seed, strata, copies[rows]
        )
        return shuffles[:, np.argsort(rows)]

    def _tested_at_once(self, result: Compared, head: Head, shuffles: np.ndarray) -> Compared:
        features = result.entrant.features
        folds = folds_of(self.scheme.assignments[0])
        parts = min(len(shuffles), 1 + shuffles.size * len(self.scorable) // _SCORES_AT_ONCE)
        aucs = []
        with progress(_shuffling_title(result), len(shuffles) * len(folds)) as advance:
            for part in np.array_split(shuffles, parts):
                scores = head.cross_validate_labellings(features, part, self.target, folds, advance)
                aucs.append(self.auc.of_labellings(scores, part))
        null = np.concatenate(aucs)
        return replace(result, null=null, p=permutation.p_value(result.statistic, null))

    def _tested_in_turn(self, result: Compared, shuffles: np.ndarray) -> Compared:
        head = result.entrant.head
        features = result.entrant.features
        shuffled = [LabelledFeatures(features, y, self.groups) for y in shuffles]
        null = np.empty(0)
        for scores, y in zip(
            self._score_each(_shuffling_title(result), head, shuffled), shuffles, strict=True
        ):
            null = np.append(null, self.auc.of_labellings(scores[None], y[None]))
            used = permutation.stopping_point(result.statistic, null, STOP_AFTER)
            if used:
                return replace(result, null=null, p=STOP_AFTER / used)
        return replace(result, null=null, p=permutation.p_value(result.statistic, null))

    def _score_each(self, title: str, head: Head, sets: Sequence[LabelledFeatures]) -> Iterator[np.ndarray]:
        """Yield the first repeat's scores of each set, a few at a time so that the caller can stop early.

        Small tree fits spend their time in Python, so they get processes and not threads.
        """
        from joblib import Parallel, delayed

        folds = folds_of(self.scheme.assignments[0])
        workers = 1 if is_tested_at_once(head) else worker_count()
        with progress(title, len(sets)) as advance:
            for start in range(0, len(sets), workers):
                batch = sets[start : start + workers]
                jobs = (delayed(head.cross_validate)(data, self.target, folds, self.seed) for data in batch)
                yield from Parallel(n_jobs=workers)(jobs)
                advance(len(batch))

    def auc_within_folds(self, result: Compared) -> Estimate:
        """Return the AUC over pairs that one model judged. It lacks the pooled AUC's downward bias."""
        assignments = self.scheme.assignments
        held_out = result.held_out
        if self.scheme.leaves_one_out:
            folds = min(_DEFAULT_FOLDS, int(groups_per_class(self.y, self.groups)[self.scorable].min()))
            assignments = Scheme.stratified(self.y, self.groups, folds, 3, self.seed).assignments
            held_out = self.held_out(result.entrant, [folds_of(assignment) for assignment in assignments])
        repeats = [
            self.auc.records_within(scores, self.y, assignment)
            for scores, assignment in zip(held_out.all_scores, assignments, strict=True)
        ]
        return self.auc.estimate(repeats, self.groups, self.seed)

    def noise_rows(
        self, name: str, head: Head, draw: Callable[[int], np.ndarray], draws: int
    ) -> list[ResultRow]:
        """Return each metric's mean over many draws of meaningless features, which ``draw(seed)`` makes.

        The interval is the one in which a further draw would fall.
        """
        seeds = [derive_seed(self.seed, "noise", index) for index in range(draws)]
        sets = [LabelledFeatures(draw(seed), self.y, self.groups) for seed in seeds]
        held_outs = [
            HeldOut(scores, self.y, self.groups, self.target)
            for scores in self._score_each(f"Scoring noise: {head.kind}", head, sets)
        ]
        note = f"mean of {draws} draws of noise; the interval holds 95% of draws"
        scored = Scored(name, head.kind, self.dataset, held_outs[0], note)
        rows = []
        for metric in self.metrics.values():
            values = np.array([held_out.value(metric) for held_out in held_outs])
            rows.append(scored.row(metric, prediction_interval(values).within(metric.bounds)))
        return rows


def is_tested_at_once(head: Head) -> bool:
    """Tell whether all the shuffles are solved together, as they are for every head but the trees."""
    return head.is_batched or head.kind not in Classes.comparison_heads


def _shuffling_title(result: Compared) -> str:
    return f"Shuffling labels: {result.encoder}, {result.protocol}"


def _with_adjusted_p(results: list[Compared]) -> list[Compared]:
    """Apply one correction over the whole table.

    Batched tests share all their permutations and get the step-down maximum. The others may have
    stopped early and get Holm's. The two families split the error rate in proportion to their size.
    """
    tested = [result for result in results if result.p is not None]
    adjusted: dict[Compared, float] = {}
    for is_batched in (True, False):
        family = [result for result in tested if is_tested_at_once(result.entrant.head) == is_batched]
        if not family:
            continue
        raw = np.array([result.p for result in family])
        if is_batched:
            statistics = np.array([result.statistic for result in family])
            within_family = permutation.step_down_max(statistics, np.stack([each.null for each in family]))
        else:
            within_family = permutation.holm(raw)
        overall = np.clip(within_family * len(tested) / len(family), raw, 1)
        adjusted |= dict(zip(family, overall.tolist(), strict=True))
    return [replace(result, p_adjusted=adjusted.get(result)) for result in results]


def adjusted_floors(permutations: Mapping[str, int], encoders: int) -> dict[str, float]:
    """Return the smallest adjusted p that each kind of head can give with its number of permutations."""
    tested = {kind: count for kind, count in permutations.items() if count and encoders}
    batched = [kind for kind in tested if is_tested_at_once(make_head(kind))]
    return {
        kind: len(tested) * (1 / len(batched) if kind in batched else encoders) / (1 + count)
        for kind, count in tested.items()
    }


@dataclass(frozen=True, eq=False)
class Ranking:
    """The outcome of a comparison."""

    comparison: Comparison
    results: list[Compared]
    """In the order of the entrants."""

    def estimate(self, result: Compared, metric: str | None = None) -> Estimate:
        """Return a result's score by the metric of this name, or by the criterion."""
        return result.held_out.estimate(self.comparison.metrics[metric or self.comparison.criterion.name])

    def merit(self, result: Compared, metric: str | None = None) -> float:
        """Return that score with the sign that makes higher better."""
        estimate = self.estimate(result, metric)
        return float(np.nan_to_num(estimate.value if estimate.higher_is_better else -estimate.value))

    @cached_property
    def _best_first(self) -> list[Compared]:
        comparison = self.comparison

        def merits(result: Compared) -> tuple[float, float, int]:
            first, second = (round(self.merit(result, name), 9) for name in (None, comparison.curve_metric))
            return first, second, -comparison.target.comparison_heads.index(result.protocol)

        return sorted(self.results, key=merits, reverse=True)

    @property
    def winner(self) -> Compared:
        """The best result by the criterion. Ties go by balanced accuracy, then to the simpler head."""
        return self._best_first[0]

    @property
    def was_picked(self) -> bool:
        """Whether the winner was chosen among several encoders or probes."""
        return len(self.results) > 1

    def corrected(self, metric: str | None = None) -> Estimate:
        """Return the winner's score, corrected for having been picked."""
        criteria = [self.estimate(result) for result in self._best_first]
        scores = [self.estimate(result, metric) for result in self._best_first]
        return corrected_for_selection(criteria, scores, winner=0)

    def corrected_for_groups(self, labelled: Dataset) -> ResultRow | None:
        """Return the winner's score with one answer for each group, corrected for having been picked."""
        grouped = [each for result in self._best_first if (each := by_group(result, labelled))]
        if not grouped:
            return None
        headline = self.comparison.metrics[self.comparison.target.metrics[0].name]
        criteria = [self.estimate(result) for result in self._best_first]
        scores = [each.held_out.estimate(headline) for each in grouped]
        return grouped[0].row(headline, corrected_for_selection(criteria, scores, winner=0).interval())

    def corrected_rows(self) -> list[ResultRow]:
        """Return the winner's scores, corrected for having been picked."""
        return [
            self.winner.row(metric, self.corrected(name).interval(), note="corrected for having been picked")
            for name, metric in self.comparison.metrics.items()
        ]

    def rows(self, metrics: Sequence[str] | None = None) -> list[ResultRow]:
        """Return each result's rows: of these metrics, or of all and of the AUC within folds."""
        comparison = self.comparison
        chosen = [comparison.metrics[name] for name in metrics or comparison.metrics]
        rows = []
        for result in self.results:
            rows += [
                _with_test(row, result) if row.metric == comparison.criterion.name else row
                for row in result_rows(result, chosen)
            ]
            if metrics is None and comparison.criterion.name == MacroAuc.name:
                within_folds = comparison.auc_within_folds(result).interval()
                row = result.row(comparison.auc, within_folds)
                rows.append(row.model_copy(update={"metric": "auc_within_folds"}))
        return rows

    @cached_property
    def differences(self) -> list[Difference]:
        """Every pair of encoders under each head, the better one first."""
        rows = []
        for kind in dict.fromkeys(result.protocol for result in self.results):
            alike = [result for result in self.results if result.protocol == kind]
            pairs = list(combinations(sorted(alike, key=lambda result: -self.merit(result)), 2))
            for name in self.comparison.main_metrics:
                metric = self.comparison.metrics[name]
                family = [paired_differences(first, second, [metric])[0] for first, second in pairs]
                adjusted = permutation.holm(np.array([row.p for row in family])).tolist()
                rows += [
                    row.model_copy(update={"p_adjusted": p}) for row, p in zip(family, adjusted, strict=True)
                ]
        return rows

    def behind_the_winner(self) -> list[str]:
        """Return the encoders that lose to the winner under its head, and that no other head rescues."""
        winner = self.winner
        criterion = self.comparison.criterion
        beaten = {
            row.reference
            for row in self.differences
            if (row.encoder, row.protocol, row.metric) == (winner.encoder, winner.protocol, criterion.name)
            and _is_significant(row.p_adjusted)
        }
        for result in self.results:
            _, low, high = self.estimate(winner).minus(self.estimate(result))
            if min(criterion.gain(low), criterion.gain(high)) <= 0:
                beaten.discard(result.encoder)
        return [name for name in dict.fromkeys(result.encoder for result in self.results) if name in beaten]

    def verdict(self, result: Compared | None = None) -> tuple[Verdict, float | None]:
        """Return the verdict on a result's encoder, and its smallest adjusted p under any head.

        By default the result is the winner, and its score is corrected for having been picked.
        """
        estimate = self.corrected() if result is None else self.estimate(result)
        result = result or self.winner
        own = [each.p_adjusted for each in self.results if each.encoder == result.encoder]
        p = min((each for each in own if each is not None), default=None)
        if _is_significant(p) and self.comparison.is_above_chance(result):
            return "signal", p
        permutations = {each.protocol: each.entrant.permutations for each in self.results}
        floors = adjusted_floors(permutations, len({each.encoder for each in self.results}))
        if not any(map(_is_significant, floors.values())):
            return "untested", p
        _, *limits = estimate.interval()
        gain = self.comparison.criterion.gain
        may_be_useful = any(gain(limit - self.comparison.useful) >= 0 for limit in limits)
        return "too few" if may_be_useful else "no signal", p


def _is_significant(p: float | None) -> bool:
    return p is not None and p < LEVEL


def _with_test(row: ResultRow, result: Compared) -> ResultRow:
    """Return the criterion's row with its permutation test. The mean of that test is an AUC's baseline."""
    fields: dict[str, object] = {"p": result.p, "p_adjusted": result.p_adjusted}
    if row.metric == MacroAuc.name:
        if len(result.null):
            fields["baseline"] = float(result.null.mean())
        if row.value is not None and row.value < CHANCE_AUC:
            fields["note"] = "under 0.5 is an artefact of holding images out, not an effect"
    return row.model_copy(update=fields)

"""From the trials of ``compare`` to result rows, a choice and a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from fewsight.core.results import Difference, ResultRow
from fewsight.evaluation.comparison import Trial
from fewsight.evaluation.task import CHANCE_AUC, Task
from fewsight.stats.means import prediction_interval
from fewsight.stats.permutation import holm
from fewsight.stats.score_intervals import Estimate, PairedDifference
from fewsight.workflows.compare.result import Choice, Verdict

LEVEL = 0.05
_USEFUL_AUC = 0.65


@dataclass(frozen=True)
class RowMaker:
    dataset: str
    task: Task

    def _row(
        self, encoder: str, probe: str, metric: str, limited: Sequence[float], note: str = ""
    ) -> ResultRow:
        value, low, high = map(float, limited)
        return ResultRow(
            encoder=encoder,
            dataset=self.dataset,
            protocol=probe,
            metric=metric,
            value=value,
            low=low,
            high=high,
            baseline=self.task.baselines()[metric],
            n=len(self.task.labels),
            note=note,
        )

    def _rows(self, trial: Trial, estimates: Mapping[str, Estimate], note: str = "") -> list[ResultRow]:
        return [
            self._row(trial.encoder, trial.probe, metric, (estimate.value, *estimate.limits()), note)
            for metric, estimate in estimates.items()
        ]

    def of_trial(self, trial: Trial, within_folds: Estimate) -> list[ResultRow]:
        auc, *others = self._rows(trial, trial.estimates | {"auc_within_folds": within_folds})
        tested: dict[str, object] = {"p": trial.p, "p_adjusted": trial.p_adjusted}
        if len(trial.null):
            tested["baseline"] = float(trial.null.mean())
        if trial.estimates["auc"].value < CHANCE_AUC:
            tested["note"] = "under 0.5 is an artefact of holding images out, not an effect"
        return [auc.model_copy(update=tested), *others]

    def of_noise(self, probe: str, draws: Mapping[str, np.ndarray]) -> list[ResultRow]:
        """The mean over draws, with the 95% prediction interval for one more."""
        rows = []
        for metric, values in draws.items():
            limited = np.clip(prediction_interval(values), -1 if metric == "kappa" else 0, 1)
            note = f"mean of {len(values)} draws of noise; the interval holds 95% of draws"
            rows.append(self._row("gaussian", probe, metric, limited.tolist(), note))
        return rows

    def differences(self, trials: Sequence[Trial]) -> list[Difference]:
        """Every pair of encoders under each probe, the one with the higher AUC first."""
        rows = []
        for probe in dict.fromkeys(trial.probe for trial in trials):
            ranked = sorted((t for t in trials if t.probe == probe), key=lambda t: -t.estimates["auc"].value)
            pairs = list(combinations(ranked, 2))
            for metric in ("auc", "accuracy") if pairs else ():
                gaps = [
                    PairedDifference(first.estimates[metric], second.estimates[metric])
                    for first, second in pairs
                ]
                raw = np.array([gap.p() for gap in gaps])
                for (first, second), gap, p, adjusted in zip(pairs, gaps, raw, holm(raw), strict=True):
                    row = self._row(first.encoder, probe, metric, (gap.value, *gap.limits())).model_dump()
                    tested = {"p": p, "p_adjusted": adjusted, "baseline": 0.0}
                    rows.append(Difference(**row | tested, reference=second.encoder))
        return rows

    def choice(
        self,
        winner: Trial,
        corrected: Mapping[str, Estimate],
        trials: Sequence[Trial],
        differences: Sequence[Difference],
    ) -> Choice:
        """An encoder is behind if it is so under the winner's probe, and no other probe rescues it."""
        beaten = {
            row.reference
            for row in differences
            if (row.encoder, row.protocol, row.metric) == (winner.encoder, winner.probe, "auc")
            and _passes(row.p_adjusted)
        }
        beaten -= {
            t.encoder
            for t in trials
            if PairedDifference(winner.estimates["auc"], t.estimates["auc"]).limits()[0] <= 0
        }
        others = [name for name in dict.fromkeys(trial.encoder for trial in trials) if name != winner.encoder]
        return Choice(
            encoder=winner.encoder,
            probe=winner.probe,
            results=self._rows(winner, corrected, "corrected for having been picked"),
            indistinguishable=[name for name in others if name not in beaten],
            behind=[name for name in others if name in beaten],
        )


def _passes(p: float | None) -> bool:
    return p is not None and p < LEVEL


def judge(
    winner: Trial, auc: Estimate, trials: Sequence[Trial], floors: Mapping[str, float]
) -> tuple[Verdict, float | None]:
    """The verdict on the winning encoder, and its smallest adjusted p under any probe.

    ``floors`` holds the smallest adjusted p that each tested probe could have given.
    """
    p = min((t.p_adjusted for t in trials if t.encoder == winner.encoder and t.p_adjusted), default=None)
    if _passes(p) and winner.estimates["auc"].value > CHANCE_AUC:
        return "signal", p
    if not any(map(_passes, floors.values())):
        return "untested", p
    return "too few" if auc.limits()[1] >= _USEFUL_AUC else "no signal", p

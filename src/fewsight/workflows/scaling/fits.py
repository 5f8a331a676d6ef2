"""One law, fitted and checked on a table of runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from fewsight.core.seeds import numpy_generator
from fewsight.workflows.scaling.fitting import Problem, rows_of
from fewsight.workflows.scaling.laws import Law, Parameters, Runs, with_repetitions
from fewsight.workflows.scaling.result import Agreement, Fit, Forecast
from fewsight.workflows.scaling.runs import can_fit

_POOR_FIT = 0.5
_NARROW = 1.1
_COLLINEAR = 0.995
_FEWEST_RESAMPLED = 3


@dataclass(frozen=True)
class Fitter:
    runs: Runs
    held: np.ndarray
    planned: Sequence[Parameters]
    starts: int
    draws: int
    seed: int
    series: str = ""

    def fit(self, law: Law) -> Fit:
        problem = Problem(law, self.runs)
        point, *rivals = optima = problem.optima(self.starts, self.seed)
        parameters, resampled = problem.parameters(point), problem.resampled(optima, self.draws, self.seed)
        predicted, loose = law.predict(parameters, self.runs), problem.undetermined(point)
        agreement = self._agreement(law, predicted, np.ones_like(self.held), problem.truth.mean())
        forecasts = [
            self._forecast(law, parameters, resampled, problem.truth - predicted, run) for run in self.planned
        ]
        train, test, tail = None, None, problem.tail()
        if self.held.any() and can_fit(law, kept := rows_of(self.runs, ~self.held)):
            part = Problem(law, kept)
            predicted = law.predict(part.parameters(part.best(self.starts, self.seed)), self.runs)
            train, test = (
                self._agreement(law, predicted, rows, part.truth.mean()) for rows in (~self.held, self.held)
            )
        ends = {name: np.quantile([each[name] for each in resampled], [tail, 1 - tail]) for name in law.free}
        return Fit(
            series=self.series,
            law=law.name,
            formula=law.formula,
            target=law.target,
            parameters=parameters,
            intervals={
                name: (min(low, parameters[name]), max(high, parameters[name]))
                for name, (low, high) in ends.items()
            },
            rivals=[problem.parameters(rival) for rival in rivals],
            unidentified=list(loose),
            warnings=_warnings(law, self.runs, loose, agreement),
            agreement=agreement,
            train=train,
            test=test,
            predicted=predicted.tolist(),
            predictions=forecasts,
        )

    def _agreement(self, law: Law, predicted: np.ndarray, rows: np.ndarray, mean: float) -> Agreement:
        truth, predicted = self.runs[law.target][rows], predicted[rows]
        inputs = np.column_stack([column[rows] for name, column in self.runs.items() if name != law.target])
        squared = (predicted - truth) ** 2
        settings = np.unique(inputs, axis=0, return_inverse=True)[1].ravel()
        # Seeds of one setting are resampled together, unless that would leave next to nothing to resample.
        if settings.max() + 1 < _FEWEST_RESAMPLED:
            settings = np.arange(len(truth))
        count = int(settings.max()) + 1
        rng = numpy_generator(self.seed, "agreement")
        times = rng.multinomial(count, np.full(count, 1 / count), 1000)[:, settings]
        low, high = np.quantile(times @ squared / times.sum(axis=1), [0.025, 0.975])
        varies = min(np.ptp(truth), np.ptp(predicted)) > 1e-9
        return Agreement(
            runs=len(truth),
            mse=squared.mean(),
            mse_low=low,
            mse_high=high,
            baseline_mse=((truth - mean) ** 2).mean(),
            pearson=np.corrcoef(truth, predicted)[0, 1] if varies else None,
            spearman=stats.spearmanr(truth, predicted).statistic if varies else None,
        )

    def _forecast(
        self,
        law: Law,
        parameters: Parameters,
        resampled: list[Parameters],
        misses: np.ndarray,
        planned: Parameters,
    ) -> Forecast:
        run = {name: np.array([value]) for name, value in planned.items()}
        value = float(law.predict(parameters, run)[0])
        # A new run misses the law as the fitted ones did, on top of the doubt about the law itself.
        misses = misses * (len(misses) / max(1, len(misses) - len(law.free))) ** 0.5
        low, high = np.quantile(
            np.array([law.predict(each, run) for each in resampled]) + misses, [0.025, 0.975]
        )
        known, asked = with_repetitions(self.runs), with_repetitions(run)
        outside = [
            name
            for name in asked
            if name in known and not known[name].min() <= asked[name][0] <= known[name].max()
        ]
        return Forecast(
            run=dict(planned), value=value, low=min(low, value), high=max(high, value), outside=outside
        )


def _warnings(law: Law, runs: Runs, loose: dict[str, str], agreement: Agreement) -> list[str]:
    found = []
    if loose:
        signs = "; ".join(f"{name} {sign}" for name, sign in loose.items())
        found.append(
            f"These runs cannot identify the {law.name} law, so do not interpret it or extrapolate: {signs}."
        )
    logs = {
        name: np.log(column) for name, column in with_repetitions({n: runs[n] for n in law.inputs}).items()
    }
    if fixed := [name for name, column in logs.items() if np.ptp(column) < np.log(_NARROW)]:
        found.append(
            f"The runs hardly differ in {' or '.join(fixed)}, so the {law.name} law cannot identify "
            f"its effect."
        )
    varied = [name for name in law.inputs if name not in fixed]
    for index, one in enumerate(varied):
        for other in varied[index + 1 :]:
            if abs(np.corrcoef(logs[one], logs[other])[0, 1]) > _COLLINEAR:
                found.append(
                    f"{one} and {other} move together, so the {law.name} law cannot identify which matters."
                )
    if agreement.mse > _POOR_FIT * agreement.baseline_mse and law.name != "compute":
        share = max(0, 1 - agreement.mse / agreement.baseline_mse)
        found.append(f"The {law.name} law explains only {share:.0%} of the variance between these runs.")
    return found

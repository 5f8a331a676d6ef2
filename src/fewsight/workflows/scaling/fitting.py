"""Fits a scaling law from many starts, checks it, and finds what the runs cannot tell about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, cycle

import numpy as np
from scipy import optimize, special, stats

from fewsight.core.seeds import numpy_generator
from fewsight.workflows.scaling.laws import EXPONENTS, Law, Parameters, Runs, rows_of, with_repetitions
from fewsight.workflows.scaling.result import Agreement, Fit, Forecast

_HUBER_DELTA = 1e-3
_STARTS_DRAWN = 10
"""This many starts are drawn for each one that is optimised."""
_MOST_OPTIMA = 4
_APART = np.log(1.5)
"""Two optima are distinct if the logarithm of some exponent or limit differs by this much."""
_POOR_FIT = 0.5
"""A law that leaves this share of the variance unexplained gets a warning."""
_NARROW = 1.1
"""An input whose largest and smallest values have a smaller ratio hardly varies."""
_COLLINEAR = 0.995
_FEWEST_RESAMPLED = 3
_LOOSEST = np.log(10) / 2
"""The standard error, in logarithms, at which a 95% interval spans a factor of a hundred."""


def settings_of(law: Law, runs: Runs) -> np.ndarray:
    """Number the runs from 0, so that those with the same inputs, such as seeds, share a number."""
    inputs = np.column_stack([runs[name] for name in law.inputs])
    return np.unique(inputs, axis=0, return_inverse=True)[1].ravel()


def settings_needed(law: Law) -> int:
    """Return how many distinct settings it takes to fit ``law``: one more than it has parameters."""
    return len(law.free) + 1


def can_fit(law: Law, runs: Runs) -> bool:
    """Return whether the runs have enough distinct settings for ``law``."""
    return len(runs[law.target]) > 0 and settings_of(law, runs).max() + 1 >= settings_needed(law)


@dataclass(frozen=True)
class LawProblem:
    """The optimisation problem of fitting a law to runs. A ``point`` holds the free parameters.

    It is least squares for a score, and the published Huber loss of logarithms for a loss.
    The search is over logarithms, except for E. An amplitude is searched as the size of its term in a typical
    run: A itself is that size at C = 1, far outside any data, and would swing with every change of exponent.
    """

    law: Law
    runs: Runs

    @property
    def truth(self) -> np.ndarray:
        """The measured scores or losses."""
        return self.runs[self.law.target]

    @property
    def errors(self) -> np.ndarray:
        """The measured values as errors, of which less is better."""
        return 1 - self.truth if self.law.target == "score" else self.truth

    def bounds(self) -> np.ndarray:
        """Return the lower and the upper bounds of a point, [2, free]."""
        scale = 1.0 if self.law.target == "score" else float(self.errors.max())

        def of(name: str) -> tuple[float, ...]:
            if name == "E":
                return 0.0, scale
            if name in self.law.amplitudes:
                return tuple(np.log((1e-7 * scale, 10 * scale)))
            return tuple(np.log((1e-3, 5.0) if name in EXPONENTS else (1e-3, 1e7)))

        return np.array([of(name) for name in self.law.free]).T

    def parameters(self, point: np.ndarray) -> dict[str, float]:
        """Return the law's parameters at a point of the search space."""
        searched = zip(self.law.free, point.tolist(), np.exp(point).tolist(), strict=True)
        found = {**self.law.held, **{name: raw if name == "E" else value for name, raw, value in searched}}
        terms = (self.law.base_terms or self.law.terms)(found, self.runs)
        for name, term in zip(self.law.amplitudes, terms, strict=True):
            if name not in self.law.held:
                found[name] /= float(np.exp(np.log(term).mean()))
        return {name: found[name] for name in self.law.parameters}

    def residuals(self, point: np.ndarray) -> np.ndarray:
        """Return each run's residual: a difference of scores, or of the logarithms of losses."""
        predicted = self.law.predict(self.parameters(point), self.runs)
        return predicted - self.truth if self.law.target == "score" else np.log(predicted / self.truth)

    def objective(self, point: np.ndarray) -> float:
        """Return the value that the fit minimises."""
        residuals = self.residuals(point)
        if self.law.target == "score":
            return float((residuals**2).sum() / 2)
        return float(special.huber(_HUBER_DELTA, residuals).sum())

    def solve(
        self, start: np.ndarray, rows: np.ndarray | slice = slice(None), steps: int = 200
    ) -> optimize.OptimizeResult:
        """Run the optimiser from ``start`` on the runs ``rows``, which may repeat."""
        robust = {} if self.law.target == "score" else {"loss": "huber", "f_scale": _HUBER_DELTA}
        low, high = self.bounds()
        with np.errstate(all="ignore"):
            return optimize.least_squares(
                lambda point: self.residuals(point)[rows],
                start.clip(low + 1e-9, high - 1e-9),
                bounds=(low, high),
                max_nfev=steps,
                ftol=1e-10,
                gtol=1e-13,
                **robust,
            )

    def best(self, starts: int, seed: int) -> np.ndarray:
        """Return the first of :meth:`optima`."""
        return self.optima(starts, seed)[0]

    def optima(self, starts: int, seed: int) -> list[np.ndarray]:
        """Return the distinct optima that fit equally well, the least extreme exponents and limits first.

        Two fit equally well if their objectives differ by less than one run's share of it.
        """
        rng = numpy_generator(seed, "scaling starts", self.law.name)
        drawn = [self._start(rng) for _ in range(_STARTS_DRAWN * starts)]
        drawn.sort(key=lambda point: np.abs(self.residuals(point)).mean())
        # The best-looking starts tend to share a valley, so some of the others are followed too.
        followed = drawn[: starts // 2] + drawn[starts // 2 :: 2 * _STARTS_DRAWN]
        rough = self._distinct([self.solve(point, steps=40) for point in followed])[:_MOST_OPTIMA]
        found = self._distinct([self.solve(each.x, steps=300) for each in rough])
        tied = [each.x for each in found if each.cost <= found[0].cost * (1 + 1 / len(self.truth))]
        return sorted(tied, key=lambda point: np.linalg.norm(self._shapes(point)))

    def _shapes(self, point: np.ndarray) -> np.ndarray:
        return point[np.isin(self.law.free, self.law.shapes)]

    def _distinct(self, found: list[optimize.OptimizeResult]) -> list[optimize.OptimizeResult]:
        kept: list[optimize.OptimizeResult] = []
        for each in sorted(found, key=lambda each: each.cost):
            if all(np.abs(self._shapes(each.x - other.x)).max() > _APART for other in kept):
                kept.append(each)
        return kept

    def _start(self, rng: np.random.Generator) -> np.ndarray:
        floor = rng.uniform(0, max(1e-6, self.errors.min()))
        left = max(1e-6, self.errors.mean() - floor) * rng.dirichlet(np.ones(len(self.law.amplitudes)))
        drawn = {"E": floor} | dict(zip(self.law.amplitudes, np.log(left), strict=True))
        for name in self.law.shapes:
            drawn[name] = rng.uniform(*np.log((0.05, 1.5) if name in EXPONENTS else (0.5, 1e4)))
        return np.array([drawn[name] for name in self.law.free])

    def resampled(self, optima: list[np.ndarray], draws: int, seed: int) -> list[Parameters]:
        """Return bootstrap fits. Whole settings are resampled, as their seeds share the law's error."""
        rng = numpy_generator(seed, "scaling bootstrap")
        settings = settings_of(self.law, self.runs)
        if settings.max() < len(self.law.free):
            # The law passes through so few settings exactly, however they are resampled.
            settings = np.arange(len(settings))
        count = int(settings.max()) + 1
        times = rng.multinomial(count, np.full(count, 1 / count), draws)[:, settings]
        rows = np.arange(len(settings))
        fits = (self.solve(start, rows.repeat(each), steps=40) for start, each in zip(cycle(optima), times))
        return [self.parameters(found.x) for found in fits]

    def tail(self) -> float:
        """Return the bootstrap quantile for a 95% interval. With few settings, 2.5% would be too narrow."""
        count = int(settings_of(self.law, self.runs).max()) + 1
        spare = max(1, count - len(self.law.free))
        return float(special.ndtr(special.stdtrit(spare, 0.025) * (count / spare) ** 0.5))

    def undetermined(self, point: np.ndarray) -> dict[str, str]:
        """Return the parameters that these runs do not identify, each with the symptom in words."""
        jacobian = optimize.approx_fprime(point, self.residuals, 1e-6).reshape(len(self.truth), -1)
        _, singular, directions = np.linalg.svd(jacobian, full_matrices=False)
        residuals = self.residuals(point)
        # Even runs without noise cannot settle what moves no prediction by a thousandth of their range.
        noise = max(
            np.linalg.norm(residuals) / max(1, len(residuals) - len(point)) ** 0.5, 1e-3 * self.spread()
        )
        errors = noise * np.linalg.norm(directions / singular.clip(min=1e-12)[:, None], axis=0)
        low, high = self.bounds()
        found = {}
        for name, value, error, least, most in zip(self.law.free, point, errors, low, high, strict=True):
            if name != "E" and min(value - least, most - value) < 0.05:
                found[name] = "ran to the edge of its range"
            elif error > (self.errors.mean() / 2 if name == "E" else _LOOSEST):
                found[name] = "can change greatly with little effect on the fit"
        return found

    def spread(self) -> float:
        """Return the range of the measured values, on the scale of the residuals."""
        return float(np.ptp(self.truth if self.law.target == "score" else np.log(self.truth)))


@dataclass(frozen=True)
class Fitter:
    """Fits laws to one series of runs, tests them on the held-out runs, and forecasts the planned ones."""

    runs: Runs
    held_out: np.ndarray
    planned: Sequence[Parameters]
    starts: int
    draws: int
    seed: int
    series: str = ""

    def fit(self, law: Law) -> Fit:
        """Fit ``law`` to all runs, and once more without those that are held out."""
        problem = LawProblem(law, self.runs)
        optima = problem.optima(self.starts, self.seed)
        parameters = problem.parameters(optima[0])
        resampled = problem.resampled(optima, self.draws, self.seed)
        unidentified = problem.undetermined(optima[0])

        predicted = law.predict(parameters, self.runs)
        agreement = self._agreement(law, predicted, np.ones_like(self.held_out), problem.truth.mean())
        residuals = problem.truth - predicted
        forecasts = [self._forecast(law, parameters, resampled, residuals, run) for run in self.planned]

        train, test = None, None
        training_runs = rows_of(self.runs, ~self.held_out)
        if self.held_out.any() and can_fit(law, training_runs):
            second = LawProblem(law, training_runs)
            predicted = law.predict(second.parameters(second.best(self.starts, self.seed)), self.runs)
            train = self._agreement(law, predicted, ~self.held_out, second.truth.mean())
            test = self._agreement(law, predicted, self.held_out, second.truth.mean())

        tail = problem.tail()
        intervals = {}
        for name in law.free:
            low, high = np.quantile([each[name] for each in resampled], [tail, 1 - tail])
            intervals[name] = (min(low, parameters[name]), max(high, parameters[name]))
        return Fit(
            series=self.series,
            law=law.name,
            formula=law.formula,
            target=law.target,
            parameters=parameters,
            intervals=intervals,
            rivals=[problem.parameters(other) for other in optima[1:]],
            unidentified=list(unidentified),
            warnings=_warnings(law, self.runs, unidentified, agreement),
            agreement=agreement,
            train=train,
            test=test,
            predicted=predicted.tolist(),
            predictions=forecasts,
        )

    def _agreement(self, law: Law, predicted: np.ndarray, rows: np.ndarray, mean: float) -> Agreement:
        """Score the predictions for ``rows``, beside the baseline of always predicting ``mean``."""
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
        residuals: np.ndarray,
        planned: Parameters,
    ) -> Forecast:
        run = {name: np.array([value]) for name, value in planned.items()}
        value = float(law.predict(parameters, run)[0])
        # A new run residuals the law as the fitted ones did, on top of the doubt about the law itself.
        residuals = residuals * (len(residuals) / max(1, len(residuals) - len(law.free))) ** 0.5
        low, high = np.quantile(
            np.array([law.predict(each, run) for each in resampled]) + residuals, [0.025, 0.975]
        )
        known = with_repetitions(self.runs)
        asked = with_repetitions(run)
        outside = [
            name
            for name in asked
            if name in known and not known[name].min() <= asked[name][0] <= known[name].max()
        ]
        return Forecast(
            run=dict(planned), value=value, low=min(low, value), high=max(high, value), outside=outside
        )


def _warnings(law: Law, runs: Runs, unidentified: dict[str, str], agreement: Agreement) -> list[str]:
    """Return the reasons not to trust a fit, as sentences."""
    found = []
    if unidentified:
        signs = "; ".join(f"{name} {sign}" for name, sign in unidentified.items())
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
    for one, other in combinations(varied, 2):
        if abs(np.corrcoef(logs[one], logs[other])[0, 1]) > _COLLINEAR:
            found.append(
                f"{one} and {other} move together, so the {law.name} law cannot identify which matters."
            )
    if agreement.mse > _POOR_FIT * agreement.baseline_mse and law.name != "compute":
        share = max(0, 1 - agreement.mse / agreement.baseline_mse)
        found.append(f"The {law.name} law explains only {share:.0%} of the variance between these runs.")
    return found

"""Scaling laws. Each is a floor E plus terms of the form amplitude × (a function of the run).

The first five predict a score, 1 − E − Σ terms, and are from "Beyond Data Size". The last two predict a
loss, E + Σ terms, and are from "Training Compute-Optimal Large Language Models" and "Scaling
Data-Constrained Language Models".
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

Runs = Mapping[str, np.ndarray]
"""The columns of a table of runs, by name."""
Parameters = Mapping[str, float]

EXPONENTS = ("alpha", "beta", "gamma", "delta", "nu", "rho")
C4_CONSTANTS = {"E": 1.869144, "A": 520.825, "B": 1487.716, "alpha": 0.3526596, "beta": 0.3526596}
"""The single-epoch law on which "Scaling Data-Constrained Language Models" fits its two half-lives."""


@dataclass(frozen=True)
class Law:
    """A scaling law: the columns that it reads, its parameters, and how it predicts its ``target``."""

    name: str
    formula: str
    inputs: tuple[str, ...]
    amplitudes: tuple[str, ...]
    shapes: tuple[str, ...]
    terms: Callable[[Parameters, Runs], list[np.ndarray]]
    """One for each amplitude."""
    target: str = "score"
    held: Parameters = field(default_factory=dict)
    """Parameters that are not fitted."""
    base_terms: Callable[[Parameters, Runs], list[np.ndarray]] | None = None
    """Where ``terms`` depend on the amplitudes: terms of about their size that do not."""

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of all its parameters."""
        return ("E", *self.amplitudes, *self.shapes)

    @property
    def free(self) -> list[str]:
        """The names of the parameters that are fitted."""
        return [name for name in self.parameters if name not in self.held]

    def predict(self, parameters: Parameters, runs: Runs) -> np.ndarray:
        """Return the score or the loss that the law gives each run."""
        pairs = zip(self.amplitudes, self.terms(parameters, runs), strict=True)
        error = np.asarray(parameters["E"] + sum(parameters[name] * term for name, term in pairs))
        return 1 - error if self.target == "score" else error


def rows_of(runs: Runs, rows: np.ndarray) -> Runs:
    """Return the runs that ``rows`` selects."""
    return {name: column[rows] for name, column in runs.items()}


def repetitions(runs: Runs) -> np.ndarray:
    """Return R, the number of passes that each run made over its unique images."""
    return runs["exposures"] / runs["unique"]


def with_repetitions(runs: Runs) -> Runs:
    """Add a column of passes over the data, if the runs have the columns to compute it from."""
    for seen, unique in (("exposures", "unique"), ("tokens", "unique_tokens")):
        if seen in runs and unique in runs:
            return {**runs, "repetitions": runs[seen] / runs[unique]}
    return runs


def _with_repeats(unique: np.ndarray, repeats: np.ndarray, limit: float) -> np.ndarray:
    """Return the effective amount of data, where all repeats together are worth ``limit`` passes."""
    return unique * (1 - limit * np.expm1(-repeats / limit))


def _additive(p: Parameters, runs: Runs) -> list[np.ndarray]:
    density = repetitions(runs) ** -p["gamma"] * runs["vendi"] ** -p.get("delta", p["gamma"])
    return [runs["exposures"] ** -p["alpha"], density]


def _effective(p: Parameters, runs: Runs) -> list[np.ndarray]:
    density = repetitions(runs) ** p.get("rho", 1) * runs["vendi"] ** p.get("nu", 1)
    return [_with_repeats(runs["unique"], density, p["x"]) ** -p["beta"]]


def _effective_original(p: Parameters, runs: Runs) -> list[np.ndarray]:
    seen = np.minimum(runs["unique"], runs["exposures"])
    return [_with_repeats(seen, runs["exposures"] / seen - 1, p["x"]) ** -p["beta"]]


def _chinchilla(p: Parameters, runs: Runs) -> list[np.ndarray]:
    return [runs["params"] ** -p["alpha"], runs["tokens"] ** -p["beta"]]


def _data_constrained(p: Parameters, runs: Runs) -> list[np.ndarray]:
    alpha, beta = p["alpha"], p["beta"]
    unique = np.minimum(runs["unique_tokens"], runs["tokens"])
    # The size that would be compute-optimal for the unique tokens; parameters beyond it count as repeats.
    balance = (alpha * p["A"] / (beta * p["B"])) ** (1 / (alpha + beta))
    useful = np.minimum(runs["params"], balance * (balance * unique) ** (beta / alpha))
    return [
        _with_repeats(useful, runs["params"] / useful - 1, p["R_N_star"]) ** -alpha,
        _with_repeats(unique, runs["tokens"] / unique - 1, p["R_D_star"]) ** -beta,
    ]


_URV = ("unique", "exposures", "vendi")
_ALL = (
    Law("additive", "1 − E − A/C^alpha − B/(V·R)^gamma", _URV, ("A", "B"), ("alpha", "gamma"), _additive),
    Law("effective", "1 − E − A/(U + U·x·(1 − exp(−R·V/x)))^beta", _URV, ("A",), ("beta", "x"), _effective),
    Law(
        "effective-original",
        "1 − E − A/(U + U·x·(1 − exp(−(R − 1)/x)))^beta",
        _URV[:2],
        ("A",),
        ("beta", "x"),
        _effective_original,
    ),
    Law(
        "compute",
        "1 − E − A/C^alpha",
        ("exposures",),
        ("A",),
        ("alpha",),
        lambda p, runs: [runs["exposures"] ** -p["alpha"]],
    ),
    Law(
        "chinchilla",
        "E + A/N^alpha + B/D^beta",
        ("params", "tokens"),
        ("A", "B"),
        ("alpha", "beta"),
        _chinchilla,
        "loss",
    ),
    Law(
        "data-constrained",
        "E + A/N′^alpha + B/D′^beta, where repeated tokens and spare parameters fade by R_D_star and "
        "R_N_star",
        ("params", "tokens", "unique_tokens"),
        ("A", "B"),
        ("alpha", "beta", "R_D_star", "R_N_star"),
        _data_constrained,
        "loss",
        base_terms=_chinchilla,
    ),
)
LAWS = {law.name: law for law in _ALL}
WITH_SEPARATE_EXPONENTS = {
    "additive": Law(
        "additive",
        "1 − E − A/C^alpha − B/(V^delta·R^gamma)",
        _URV,
        ("A", "B"),
        ("alpha", "gamma", "delta"),
        _additive,
    ),
    "effective": Law(
        "effective",
        "1 − E − A/(U + U·x·(1 − exp(−R^rho·V^nu/x)))^beta",
        _URV,
        ("A",),
        ("beta", "x", "rho", "nu"),
        _effective,
    ),
}

"""The arms of an experiment: the product of its axes, less its exclusions, and its baselines."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from fewsight.core.config import flatten
from fewsight.core.errors import FewsightError, unknown_name
from fewsight.workflows.study.spec import Evaluation, Experiment

_NOT_FOR_BASELINES = ("subset", "selection", "checkpoints", "branches", "init", "teacher", "encoder")


@dataclass(frozen=True)
class Arm:
    """One point of the grid, which is run once for each seed."""

    experiment: Experiment
    axes: dict[str, str]
    """As shown."""
    own: dict[str, Any]
    """What its axes set."""
    seeds: list[tuple[int, int]]
    evaluations: tuple[Evaluation, ...]
    baseline: str = ""

    @property
    def settings(self) -> dict[str, Any]:
        shared = self.experiment.settings
        return {
            key: value for key, value in shared.items() if not self.baseline or key not in _NOT_FOR_BASELINES
        } | self.own

    @property
    def name(self) -> str:
        parts = [*filter(None, [self.baseline]), *(f"{axis}={value}" for axis, value in self.axes.items())]
        return ", ".join(parts) or self.settings.get("baseline") or "the one arm"

    def candidates(self) -> list[dict[str, Any]]:
        """The values to choose among on validation data. An arm that trains nothing has none to choose."""
        trains = not self.settings.get("encoder") and self.settings.get("task", "pretrain") == "pretrain"
        tune = self.experiment.tune if trains else {}
        return [dict(zip(tune, values, strict=True)) for values in product(*tune.values())]


def shown(value: Any) -> str:
    """A value of an axis. That of a linked axis is a table, which goes by its ``name``."""
    if isinstance(value, Mapping):
        return (
            shown(value["name"])
            if "name" in value
            else " ".join(f"{k}={shown(v)}" for k, v in flatten(value).items())
        )
    if isinstance(value, float):
        return f"{value:.10g}"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _sets(axis: str, value: Any) -> dict[str, Any]:
    return (
        flatten({key: each for key, each in value.items() if key != "name"})
        if isinstance(value, Mapping)
        else {axis: value}
    )


def matches(rule: Mapping[str, Any], axes: Mapping[str, str]) -> bool:
    """A list in the rule stands for any of its values."""
    return all(axes.get(axis) in _alternatives(wanted) for axis, wanted in rule.items())


def _alternatives(wanted: Any) -> list[str]:
    return [shown(wanted), *map(shown, wanted if isinstance(wanted, list) else ())]


def arms_of(experiment: Experiment) -> list[Arm]:
    _check_rules(experiment)
    arms = []
    for values in product(*experiment.axes.values()):
        point, own = dict(zip(experiment.axes, values, strict=True)), dict[str, Any]()
        for axis, value in point.items():
            if twice := sorted(_sets(axis, value).keys() & {*own, *experiment.tune}):
                raise FewsightError(
                    f"In {experiment.name}, {twice[0]} is set by two axes, or is also tuned. Keep one."
                )
            own |= _sets(axis, value)
        axes = {axis: shown(value) for axis, value in point.items()}
        seeds = [
            pair
            for pair in experiment.seed_pairs
            if not any(matches(rule, axes | {"seed": str(pair[1])}) for rule in experiment.exclude)
        ]
        arms += [Arm(experiment, axes, own, seeds, experiment.evaluate)] if seeds else []
    if not arms:
        raise FewsightError(f"The exclusions of {experiment.name} leave no cell. Drop one.")
    return arms + list({arm.name: arm for each in arms for arm in _baselines(each)}.values())


def _check_rules(experiment: Experiment) -> None:
    """An exclusion that can match nothing is a slip, and would silently run cells that were not wanted."""
    known = {axis: list(map(shown, values)) for axis, values in experiment.axes.items()}
    for axis, values in known.items():
        if len(set(values)) < len(values):
            raise FewsightError(f"The axis '{axis}' has a value twice. Give each once.")
    for axis, wanted in experiment.versus.items():
        if axis in known and isinstance(wanted, list) and shown(wanted) not in known[axis]:
            raise FewsightError(f"versus names several values of '{axis}'. Name the one to compare with.")
    known["seed"] = [str(model) for _, model in experiment.seed_pairs]
    for axis, wanted in (pair for rule in (*experiment.exclude, experiment.versus) for pair in rule.items()):
        if axis not in known:
            raise unknown_name(f"axis of {experiment.name}", axis, known)
        if axis != "seed" and not set(_alternatives(wanted)) & set(known[axis]):
            raise unknown_name(f"value of {axis}", shown(wanted), known[axis])


def _baselines(arm: Arm) -> Iterator[Arm]:
    """They keep only the axes that change the data or the backbone, or the budget of one that trains."""
    experiment = arm.experiment
    for name in experiment.baselines:
        kept = ["data", "test", "recipe"] + (["budget"] if name == "supervised" else [])
        own = {key: value for key, value in arm.own.items() if key in kept or key.startswith("backbone.")}
        axes = {
            axis: label
            for axis, label in arm.axes.items()
            if any(_sets(axis, value).keys() & own.keys() for value in experiment.axes[axis])
        }
        base = replace(arm, axes=axes, seeds=experiment.seed_pairs, baseline=name)
        if name == "untrained":
            yield replace(base, own=own | {"encoder": "random", "baseline": name})
            continue
        first = experiment.evaluate[0]
        if first.suite:
            raise FewsightError(
                "The supervised baseline learns the labels of the first [[evaluate]], so that cannot "
                "be a suite."
            )
        supervised = {"method": "supervised", "views.local_crops": 0, "baseline": name}
        supervised |= {"data": first.data} if first.data else {}
        supervised |= {"test": first.test} if first.data or first.test else {}
        yield replace(base, own=own | supervised, evaluations=(Evaluation(protocol=("head",)),))

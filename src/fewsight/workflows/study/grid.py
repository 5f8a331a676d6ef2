"""The arms of an experiment, and the settings of each.

The arms are the product of its axes, less its exclusions, and then its baselines.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from fewsight.core.config import flatten, setting_names
from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.plugins import KEY
from fewsight.methods.registry import DEFAULT_METHOD, foreign_tables, method_names, parse_method
from fewsight.training.recipe import recipe_type, recipe_with_plugins
from fewsight.workflows.study.sources import StudyData
from fewsight.workflows.study.spec import CellOptions, Evaluation, Experiment, checked

_NOT_FOR_BASELINES = ("subset", "selection", "checkpoints", "branches", "init", "teacher", "encoder")


@dataclass(frozen=True)
class Arm:
    """One point of the grid, which is run once for each seed."""

    experiment: Experiment
    axes: dict[str, str]
    """Its value on each axis, as the results show it."""
    own: dict[str, Any]
    """The settings that its axes give it."""
    seeds: list[tuple[int, int]]
    evaluations: tuple[Evaluation, ...]
    baseline: str = ""

    @property
    def settings(self) -> dict[str, Any]:
        """The experiment's settings, with its own on top."""
        shared = self.experiment.settings
        if self.baseline:
            shared = {key: value for key, value in shared.items() if key not in _NOT_FOR_BASELINES}
        return shared | self.own

    @property
    def name(self) -> str:
        """Its name in messages, such as ``subset=1000, method=dino``."""
        parts = [self.baseline] if self.baseline else []
        parts += [f"{axis}={value}" for axis, value in self.axes.items()]
        return ", ".join(parts) or self.settings.get("baseline") or "the one arm"

    def candidates(self) -> list[dict[str, Any]]:
        """Return the settings to choose among on validation data. One that trains nothing has no choice."""
        trains = not self.settings.get("encoder") and self.settings.get("task", "pretrain") == "pretrain"
        tune = self.experiment.tune if trains else {}
        return [dict(zip(tune, values, strict=True)) for values in product(*tune.values())]


def axis_value(value: Any) -> str:
    """Return a value of an axis as text. That of a linked axis is a table, which goes by its ``name``."""
    if isinstance(value, Mapping):
        if "name" in value:
            return axis_value(value["name"])
        return " ".join(f"{key}={axis_value(each)}" for key, each in flatten(value).items())
    if isinstance(value, float):
        return f"{value:.10g}"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def settings_of(axis: str, value: Any) -> dict[str, Any]:
    """Return the settings that one value of an axis stands for."""
    if isinstance(value, Mapping):
        return flatten({key: each for key, each in value.items() if key != "name"})
    return {axis: value}


def matches(rule: Mapping[str, Any], axes: Mapping[str, str]) -> bool:
    """Return whether an arm's ``axes`` fit a rule, in which a list stands for any of its values."""
    return all(axes.get(axis) in _alternatives(wanted) for axis, wanted in rule.items())


def _alternatives(wanted: Any) -> list[str]:
    """Return the values that a rule accepts. A list may also be one value of an axis."""
    members = wanted if isinstance(wanted, list) else []
    return [axis_value(each) for each in (wanted, *members)]


def arms_of(experiment: Experiment) -> list[Arm]:
    """Return the arms of an experiment, and then its baselines."""
    _check_rules(experiment)
    arms = []
    for values in product(*experiment.axes.values()):
        point = dict(zip(experiment.axes, values, strict=True))
        own: dict[str, Any] = {}
        for axis, value in point.items():
            if twice := sorted(settings_of(axis, value).keys() & {*own, *experiment.tune}):
                raise FewsightError(
                    f"In {experiment.name}, {twice[0]} is set by two axes, or is also tuned. Keep one."
                )
            own |= settings_of(axis, value)
        axes = {axis: axis_value(value) for axis, value in point.items()}
        seeds = [
            pair
            for pair in experiment.seed_pairs
            if not any(matches(rule, axes | {"seed": str(pair[1])}) for rule in experiment.exclude)
        ]
        if seeds:
            arms.append(Arm(experiment, axes, own, seeds, experiment.evaluate))
    if not arms:
        raise FewsightError(f"The exclusions of {experiment.name} leave no cell. Drop one.")
    baselines = {baseline.name: baseline for arm in arms for baseline in _baselines(arm)}
    return [*arms, *baselines.values()]


def _check_rules(experiment: Experiment) -> None:
    """Refuse an exclusion that can match nothing, which would silently run cells that were not wanted."""
    known = {axis: list(map(axis_value, values)) for axis, values in experiment.axes.items()}
    for axis, values in known.items():
        if len(set(values)) < len(values):
            raise FewsightError(f"The axis '{axis}' has a value twice. Give each once.")
    for axis, wanted in experiment.versus.items():
        if axis in known and isinstance(wanted, list) and axis_value(wanted) not in known[axis]:
            raise FewsightError(f"versus names several values of '{axis}'. Name the one to compare with.")
    known["seed"] = [str(model) for _, model in experiment.seed_pairs]
    for axis, wanted in (pair for rule in (*experiment.exclude, experiment.versus) for pair in rule.items()):
        if axis not in known:
            raise unknown_name(f"axis of {experiment.name}", axis, known)
        if axis != "seed" and not set(_alternatives(wanted)) & set(known[axis]):
            raise unknown_name(f"value of {axis}", axis_value(wanted), known[axis])


def needs_vit(method: str) -> bool:
    """Return whether ``method`` names one that cannot train a convolutional net."""
    return method in method_names() and bool(parse_method(method)[0].needs_vit)


def _needs_own_baseline(arm: Arm) -> bool:
    """Return whether the arm's method may have another network than the others, or another protocol."""
    method = str(arm.own.get("method", ""))
    if not needs_vit(method):
        return False
    kind, _ = parse_method(method)
    is_settled = "backbone.kind" in arm.settings and all(each.protocol for each in arm.evaluations)
    # MAE's default of fixed positions alone moves an untrained network's score by several points.
    has_own_defaults = any(key.startswith("backbone") for key in kind.small_data_settings(images=1, steps=1))
    return not is_settled or has_own_defaults or bool(kind.backbone_settings(kind.config_type()))


def _baselines(arm: Arm) -> Iterator[Arm]:
    """Yield an arm's baselines. They keep only the axes that change the data, the encoder or a budget."""
    experiment = arm.experiment
    for name in map(str, experiment.baselines):
        kept = ["data", "test", "recipe", "fit"] + (["budget"] if name == "supervised" else ["whiten"])
        own = {key: value for key, value in arm.own.items() if key in kept or key.startswith("backbone.")}
        axes = {
            axis: label
            for axis, label in arm.axes.items()
            if any(settings_of(axis, value).keys() & own.keys() for value in experiment.axes[axis])
        }
        base = replace(arm, axes=axes, seeds=experiment.seed_pairs, baseline=name)
        if name == "untrained":
            if _needs_own_baseline(arm):
                own["method"] = arm.own["method"]
                name = f"{name} ({own['method']})"
            yield replace(base, own=own | {"encoder": "random", "baseline": name}, baseline=name)
            continue
        first = experiment.evaluate[0]
        if first.suite:
            raise FewsightError(
                "The supervised baseline learns the labels of the first [[evaluate]], so that cannot "
                "be a suite."
            )
        supervised = {"method": "supervised", "views.local_crops": 0, "baseline": name}
        if first.data:
            supervised["data"] = first.data
        if first.data or first.test:
            supervised["test"] = first.test
        yield replace(base, own=own | supervised, evaluations=(Evaluation(protocol=("head",)),))


def options_and_settings(
    arm: Arm, tuned: dict[str, Any], arms: list[Arm], sources: StudyData
) -> tuple[CellOptions, dict[str, Any]]:
    """Part an arm's settings into the cell's own options and the keys of its recipe."""
    given = arm.settings | tuned
    own_options = {key: value for key, value in given.items() if key in CellOptions.model_fields}
    options = checked(CellOptions, own_options, "The cell")
    settings = {key: value for key, value in given.items() if key not in own_options}
    recipe = recipe_with_plugins(sources.file_or_name(options.recipe)) if options.recipe else {}
    if options.task == "pretrain":
        _check_names(settings)
    if not options.data:
        raise FewsightError('It has no data. Name some, like data = "images".')
    if options.class_sizes and (options.task != "compare" or len(options.class_sizes) < 2):
        raise FewsightError('class_sizes needs task = "compare", and two sizes or more.')
    if options.task != "pretrain":
        return options, settings
    if "budget" in settings:
        recipe.pop("optim.replanned", None)
    settings = recipe | settings

    has_several_methods = (
        arm.baseline
        or any("method" in other.own for other in arms if other.experiment is arm.experiment)
        or len({other.settings.get("method") for other in arms}) > 1
    )
    if has_several_methods:
        # The study's shared settings may then hold a table for each of them.
        foreign = foreign_tables(str(settings.get("method", DEFAULT_METHOD)))
        for key in settings.keys() - arm.own.keys() - tuned.keys():
            if key.partition(".")[0] in foreign:
                del settings[key]
    return options, settings


def _check_names(settings: dict[str, Any]) -> None:
    """Refuse a key that no method's recipe has."""
    if KEY in settings:
        raise FewsightError(f"{KEY} are loaded for the whole study. Move the key to the top of the file.")
    parse_method(str(settings.get("method", DEFAULT_METHOD)))
    known = {key for method in method_names() for key in setting_names(recipe_type(method))}
    for key in settings:
        if key not in known and not key.startswith("curation."):
            same_leaf = sorted(name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2])
            if same_leaf:
                raise FewsightError(
                    f"Unknown setting or axis '{key}'. Did you mean {' or '.join(map(repr, same_leaf))}?"
                )
            raise unknown_name(
                "setting or axis", key, sorted({*known, *CellOptions.model_fields, *Experiment.model_fields})
            )

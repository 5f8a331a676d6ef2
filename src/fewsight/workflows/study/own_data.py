"""``--data``: a study that was written for other images, on the user's."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fewsight.core.messages import notify
from fewsight.data.suites.published import SUITES
from fewsight.workflows.study.grid import axis_value, settings_of
from fewsight.workflows.study.sources import StudyData
from fewsight.workflows.study.spec import Evaluation, Experiment, Study

_OF_THE_DATA = {"data", "test", "images", "bands", "edited", "labels"}
"""The keys that describe the images which the study was written for."""
_SMALLEST_SUBSET = 64


def on_own_data(study: Study, data: str, test: str, given: Mapping[str, Any], sources: StudyData) -> Study:
    """Return the study with every cell trained and scored on ``data``. The ``given`` overrides stay."""
    data, test = (_as_found_here(name, sources) for name in (data, test))
    own = {"data": data, "test": test} | {key: given[key] for key in _OF_THE_DATA & given.keys()}
    trains = any(each.settings.get("task", "pretrain") == "pretrain" for each in study.experiments)
    name = Path(data).name
    sizes = {}
    if trains:
        split = sources.split(data, test)
        name = split.pool.name.removesuffix("/train")
        sizes = _smaller_subsets(study, len(split.pool), given.get("subset"))
    changes = [f"Every cell uses {name}, in place of the data that the study names."]
    if sizes:
        changes.append(f"Subsets follow its size: {', '.join(f'{a:,} → {b:,}' for a, b in sizes.items())}.")
    notify(" ".join(changes), kind="a study was run on other data")
    return study.model_copy(
        update={
            "title": f"{study.title}, on {name}",
            "experiments": tuple(_adapted(each, own, sizes) for each in study.experiments),
            # Those of trainings name data sets and sizes that are gone, so the default ones take their place.
            "figures": () if trains else study.figures,
        }
    )


def _as_found_here(name: str, sources: StudyData) -> str:
    """Return a path from the command line so that a namesake beside the study is not taken for it."""
    path = Path(name).expanduser()
    is_hidden = name and path.exists() and not sources.path(name).samefile(path)
    return str(path.absolute()) if is_hidden else name


def _smaller_subsets(study: Study, images: int, asked: int | None) -> dict[int, int]:
    """Return a size for each of the study's subsets, in proportion, if its data are larger than these."""
    tables = [table for experiment in study.experiments for table in _tables(experiment)]
    sizes = sorted({size for table in tables if isinstance(size := table.get("subset"), int)} - {0, asked})
    largest = max([0, *sizes, *(each.settings.get("images", 0) for each in study.experiments)])
    if not sizes or sizes[-1] <= images:
        return {}
    return {size: min(images, max(_SMALLEST_SUBSET, round(size * images / largest))) for size in sizes}


def _tables(experiment: Experiment) -> list[Mapping[str, Any]]:
    """Return the shared settings, and those that each value of an axis gives."""
    of_axes = (settings_of(axis, value) for axis, values in experiment.axes.items() for value in values)
    return [experiment.settings, *of_axes]


def _adapted(experiment: Experiment, own: Mapping[str, Any], sizes: Mapping[int, int]) -> Experiment:
    axes: dict[str, list[Any]] = {}
    renamed: dict[str, dict[str, str]] = {}
    for axis, values in experiment.axes.items():
        keys = {key for value in values for key in settings_of(axis, value)}
        is_of_data_sets = keys & {"data", "test"} and keys <= {*_OF_THE_DATA, "budget"}
        if not is_of_data_sets:
            adapted = [_resized(axis, _without_data(value), sizes) for value in values]
            renamed[axis] = dict(zip(map(axis_value, values), map(axis_value, adapted), strict=True))
            axes[axis] = list({axis_value(value): value for value in adapted}.values())

    def translated(rule: Mapping[str, Any]) -> dict[str, Any]:
        return {key: _renamed(wanted, renamed.get(key, {})) for key, wanted in rule.items()}

    gone = experiment.axes.keys() - axes.keys()
    settings = _without_data(experiment.settings)
    versus = {key: value for key, value in experiment.versus.items() if key not in gone}
    return experiment.model_copy(
        update={
            "settings": _resized("", settings, sizes) | {key: value for key, value in own.items() if value},
            "axes": axes,
            "exclude": tuple(translated(rule) for rule in experiment.exclude if not gone & rule.keys()),
            "versus": translated(versus),
            "evaluate": _on_the_cells_own_data(experiment.evaluate),
        }
    )


def _without_data(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: each for key, each in value.items() if key not in _OF_THE_DATA}


def _resized(axis: str, value: Any, sizes: Mapping[int, int]) -> Any:
    """Return a value of an axis with its new subset. A name that gave the old size gives the new one."""
    if not isinstance(value, Mapping):
        return sizes.get(value, value) if axis == "subset" else value
    if value.get("subset") not in sizes:
        return value
    changed = {"subset": sizes[value["subset"]]}
    if re.search(r"\d", str(value.get("name", ""))):
        words = [word for word in str(value["name"]).split() if not re.search(r"\d", word)]
        return {**value, **changed, "name": " ".join([*words, str(changed["subset"])])}
    return {**value, **changed}


def _renamed(wanted: Any, names: Mapping[str, str]) -> Any:
    if isinstance(wanted, list) and axis_value(wanted) not in names:
        return [_renamed(each, names) for each in wanted]
    return names.get(axis_value(wanted), wanted)


def _on_the_cells_own_data(evaluations: tuple[Evaluation, ...]) -> tuple[Evaluation, ...]:
    """Return each protocol once. A table without one is kept only if it is alone."""
    kept: list[Evaluation] = []
    for each in evaluations:
        protocols = each.protocol or ((SUITES[each.suite].protocol,) if each.suite in SUITES else ())
        new = tuple(name for name in protocols if all(name not in other.protocol for other in kept))
        if new:
            kept.append(Evaluation(protocol=new, label_fractions=each.label_fractions, probe=each.probe))
    first = evaluations[0]
    return tuple(kept) or (Evaluation(label_fractions=first.label_fractions, probe=first.probe),)

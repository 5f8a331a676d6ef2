"""The settings of an arm, parted into the cell's own options and the keys of its recipe."""

from typing import Any

from fewsight.core.config import setting_names
from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.plugins import KEY
from fewsight.methods.registry import METHODS, method_names, parse_method
from fewsight.training.recipe import recipe_type, recipe_with_plugins
from fewsight.workflows.study.plan.grid import Arm
from fewsight.workflows.study.sources import Sources
from fewsight.workflows.study.spec import CellOptions, Experiment, checked


def options_and_settings(
    arm: Arm, tuned: dict[str, Any], arms: list[Arm], sources: Sources
) -> tuple[CellOptions, dict[str, Any]]:
    given = arm.settings | tuned
    options = checked(
        CellOptions,
        {key: value for key, value in given.items() if key in CellOptions.model_fields},
        "The cell",
    )
    settings = {key: value for key, value in given.items() if key not in CellOptions.model_fields}
    recipe = recipe_with_plugins(sources.file_or_name(options.recipe)) if options.recipe else {}
    if options.task == "pretrain":
        _check_names(settings)
    if not options.data:
        raise FewsightError('It has no data. Name some, like data = "images".')
    if options.task != "pretrain":
        return options, settings
    if "budget" in settings:
        recipe.pop("optim.replanned", None)
    settings = recipe | settings
    # The study's shared settings may hold a table for each of its methods.
    foreign = {*METHODS, "sgc"} - set(str(settings.get("method", "dino")).split("+"))
    is_mixed = arm.baseline or any(
        "method" in other.own for other in arms if other.experiment is arm.experiment
    )
    is_mixed = is_mixed or len({other.settings.get("method") for other in arms}) > 1
    return options, {
        key: value
        for key, value in settings.items()
        if key in arm.own or key in tuned or key.partition(".")[0] not in foreign or not is_mixed
    }


def _check_names(settings: dict[str, Any]) -> None:
    if KEY in settings:
        raise FewsightError(f"{KEY} are loaded for the whole study. Move the key to the top of the file.")
    parse_method(str(settings.get("method", "dino")))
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

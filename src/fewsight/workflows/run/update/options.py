"""The options that an update takes over from the earlier run, wherever it is not given others."""

import math
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from fewsight.core.budget import Budget
from fewsight.core.config import parse_overrides
from fewsight.core.messages import notify
from fewsight.core.run_folder import RunFolder
from fewsight.encoders.base import DEFAULT_MODELS
from fewsight.predictor.storage import stored_structure
from fewsight.training.recipe import DEFAULT_BUDGET
from fewsight.workflows.run.inputs import LABEL_FREE_METHOD, RunOptions, RunSettings

# The keys of a run's request that are not settings. So are those with a space, which describe files.
_NOT_SETTINGS = (
    *("method", "budget", "auto", "seed", "released", "bands", "max_params", "fit", "precision"),
    *("min_recall", "data", "labelled", "test", "replay", "update", "plugins", "false_alarms"),
)
_CHOOSING_THE_ENCODER = ("method", "released", "bands", "max_params", "fit", "precision")


def with_inherited(given: RunOptions, parent: RunFolder) -> RunOptions:
    """Return the options, with the earlier run's in place of each that is at its default."""
    earlier = _options_of(parent)
    settings = parse_overrides(given.settings)
    says_how_to_train = given.recipe is not None or "method" in settings
    if given.encoder or given.from_scratch or says_how_to_train:
        earlier = replace(earlier, encoder=None, from_scratch=False)
    earlier_settings = {} if says_how_to_train else parse_overrides(earlier.settings)
    if given.encoder:
        earlier_settings.pop("method", None)

    if given.task or given.column or given.order:
        # Another column may be another task, and another task has no use for the earlier order.
        is_same_target = not given.column or given.structure.column == earlier.structure.column
        task = earlier.task if is_same_target and not given.order else None
        keeps_order = is_same_target and given.structure.task in (None, earlier.task)
        earlier = replace(earlier, task=task, order=earlier.order if keeps_order else None)

    defaults = RunOptions()
    inherited = {
        field.name: getattr(earlier, field.name)
        for field in fields(given)
        if field.name != "settings"
        and _is_at(given, field.name, defaults)
        and not _is_at(earlier, field.name, defaults)
    }
    if "budget" in settings:
        inherited.pop("budget", None)
    named = [f"--{name.replace('_', '-')}" for name in inherited]
    named += [key for key in earlier_settings if key not in settings]
    if named:
        notify(
            f"These are as in the earlier run: {', '.join(named)}.",
            kind="options taken over from the earlier run",
            count=len(named),
        )
    return replace(given, **inherited, settings=earlier_settings | settings)


def _is_at(options: RunOptions, name: str, defaults: RunOptions) -> bool:
    value = getattr(options, name)
    default = getattr(defaults, name)
    return value is None or (isinstance(value, list | tuple) and not value) or value == default


def _options_of(parent: RunFolder) -> RunOptions:
    request = parent.request
    settings = {key: value for key, value in request.items() if key not in _NOT_SETTINGS and " " not in key}
    models = request["released"]
    if not models and (request["method"] != LABEL_FREE_METHOD or not request["auto"]):
        settings["method"] = request["method"]
    if not request["auto"]:
        settings["auto"] = False
    max_params = float(request["max_params"])
    return RunOptions(
        budget=None if request["budget"] == str(Budget.parse(DEFAULT_BUDGET)) else request["budget"],
        from_scratch=not models,
        max_params=None if math.isinf(max_params) else max_params,
        min_recall=request.get("min_recall"),
        false_alarms=request.get("false_alarms"),
        encoder=None if models == list(DEFAULT_MODELS) else models,
        **stored_structure(parent.path).given(),
        bands=request["bands"],
        fit=request.get("fit"),
        precision=request.get("precision", "auto"),
        seed=request["seed"],
        settings=settings,
    )


def asks_for_another_encoder(settings: RunSettings, request: Mapping[str, Any]) -> bool:
    """Tell whether the earlier run, which had this ``request``, chose its encoder under other options."""
    identity = settings.identity() | {"bands": settings.bands and list(settings.bands)}
    backbone = [key for key in identity if key.startswith("backbone.")]
    return any(_plain(identity.get(key)) != request.get(key) for key in (*_CHOOSING_THE_ENCODER, *backbone))


def _plain(value: Any) -> Any:
    return [*map(_plain, value)] if isinstance(value, list | tuple) else value

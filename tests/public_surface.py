"""What the user docs show, as lines. `python -m tests.public_surface` pins what is new."""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import numpy as np
import typer
from pydantic import BaseModel

import fewsight
from fewsight import extend
from fewsight.cli.app import app
from fewsight.core.config import setting_names
from fewsight.core.recipe_files import built_in_recipes
from fewsight.curation.hierarchy import CurationConfig
from fewsight.methods.registry import METHODS, method_names
from fewsight.targets.classes import Classes
from fewsight.training.recipe import recipe_type
from fewsight.workflows.compare.settings import CompareSettings
from fewsight.workflows.sensitivity.api import SensitivitySettings
from fewsight.workflows.study.result import LEADING, TRAILING, ClaimSpec, FigureSpec
from fewsight.workflows.study.spec import CellOptions, Evaluation, Experiment, SlurmConfig

PINNED = Path(__file__).with_suffix(".txt")
PYTHON_PAGE = Path(__file__).parent.parent / "docs" / "python.md"
EVERY_RESULT = "every result"
REQUIRED = " is required"
"""Ends the only kind of line whose addition breaks a script, and whose removal does not."""
_ATTRIBUTES = {
    "extend.Batch": ("views", "labels", "drawn"),
    "extend.Setup": ("backbone", "views", "batch_size", "classes"),
}
_HOOKS = {
    "Method": "forward draw after_step small_data_settings judged_by couples_batch macs config_type",
    "JointEmbedding": "make_criterion momentum_range",
    "Criterion": "forward after_step",
    "ViewChange": "draw apply",
    "Network": "forward layers config_type",
    "Clock": "anneal",
}


def _commands():
    for name, command in typer.main.get_command(app).commands.items():
        places = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            for word in (
                [f"argument {places.index(each)}"] if each in places else each.opts + each.secondary_opts
            ):
                yield f"command {name} {word}"
                if each.required:
                    yield f"command {name} {word}{REQUIRED}"


def _signature(name, function):
    yield f"python {name}"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        yield f"python {name}({each.name})" + f" at {place}" * (each.kind is not each.KEYWORD_ONLY)
        if each.default is each.empty and each.name != "self":
            yield f"python {name}({each.name}){REQUIRED}"


def documented_fields():
    """The tables in docs/python.md: for ``run``, ``run.candidates`` and so on, the fields that they list."""
    section = PYTHON_PAGE.read_text("utf-8").partition("\n## Results")[2]
    fields = {}
    for first, listed in re.findall(r"^\|(?! Of |-)(.*?)\|(.*?)\|", section, re.MULTILINE):
        # An empty first cell continues the row above. The result's type stands in brackets.
        if first.strip():
            owners = re.findall(r"`(.+?)`", first.partition("(")[0]) or [EVERY_RESULT]
        for owner in owners:
            fields.setdefault(owner, []).extend(re.findall(r"`(.+?)`", listed))
    return fields


def _model_in(annotation):
    """The pydantic model in ``Model``, ``list[Model]`` or ``Model | None``."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)


def _columns_of_classes():
    return [*Classes(["a", "b"]).decide(np.eye(2), {"inverse_temperature": 1.0}), "unfamiliar"]


def _result_fields():
    """They are attributes in Python, and most are keys in JSON. A documented field must exist."""
    documented = documented_fields()
    common = documented.pop(EVERY_RESULT)
    for owner, keys in documented.items():
        name, _, inner = owner.partition(".")
        public = getattr(fewsight, name)
        is_function = inspect.isfunction(public)
        model = inspect.signature(public).return_annotation if is_function else public
        if inner:
            model = _model_in(model.model_fields[inner].annotation)
        fields = model.model_fields | model.model_computed_fields
        if is_function and not inner:
            keys = [*keys, *(key for key in common if key in fields)]
        if owner == "predict.predictions":
            # A prediction has the columns that its target decides on.
            fields |= dict.fromkeys(_columns_of_classes())
        for key in keys:
            is_in_json = not getattr(fields[key], "exclude", False)
            yield f"{'json' if is_in_json else 'attribute'} {owner}.{key}"


def _python():
    named = {name: getattr(fewsight, name) for name in fewsight.__all__}
    for name, value in (named | {f"extend.{name}": getattr(extend, name) for name in extend.__all__}).items():
        yield f"python {name}"
        if inspect.isfunction(value) or name.endswith(("Encoder", "Classifier")):
            yield from _signature(name, value)
        elif name == "Predictor":
            yield from _signature("Predictor.predict", value.predict)
            yield from _signature("Predictor.load", value.load)
        elif name == "Gallery":
            yield from _signature("Gallery.similar", value.similar)
            yield from _signature("Gallery.load", value.load)
        elif name in _ATTRIBUTES:
            keys = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
            yield from (f"attribute {name}.{key}" for key in keys if key in _ATTRIBUTES[name])
    for owner, hooks in _HOOKS.items():
        for hook in hooks.split():
            name, member = f"extend.{owner}.{hook}", getattr(getattr(extend, owner), hook)
            yield from _signature(name, member) if inspect.isroutine(member) else [f"attribute {name}"]


def _settings():
    for method in (name for name in method_names() if name.partition("+")[0] in METHODS.built_in):
        yield f"method {method}"
        yield from (f"recipe {key}" for key in setting_names(recipe_type(method)))
    tables = {
        "compare ": CompareSettings,
        "sensitivity ": SensitivitySettings,
        "curate ": CurationConfig,
        "study ": Experiment,
        "study cell ": CellOptions,
        "study evaluate.": Evaluation,
        "study slurm.": SlurmConfig,
        "study figure.": FigureSpec,
        "study claim.": ClaimSpec,
    }
    yield from (f"{prefix}{key}" for prefix, kind in tables.items() for key in setting_names(kind))
    yield from (f"study column {column}" for column in (*LEADING, *TRAILING))
    yield from (
        f"built in {name}" for folder in ("", "curation", "studies") for name in built_in_recipes(folder)
    )


def surface():
    return {*_commands(), *_python(), *_result_fields(), *_settings()}


def pinned():
    return set(PINNED.read_text("utf-8").splitlines())


def breaks(before, now):
    """What is gone, and what a call that worked before would now have to give."""
    owners = {line.partition("(")[0] for line in before} | {" ".join(line.split()[:2]) for line in before}
    demanded = {
        line
        for line in now - before
        if line.endswith(REQUIRED) and " ".join(line.partition("(")[0].split()[:2]) in owners
    }
    return sorted({line for line in before - now if not line.endswith(REQUIRED)} | demanded)


if __name__ == "__main__":
    if broken := breaks(pinned(), surface()):
        raise SystemExit("\n".join(["These would break users' scripts:", *broken]))
    PINNED.write_text("".join(f"{line}\n" for line in sorted(surface())), "utf-8")

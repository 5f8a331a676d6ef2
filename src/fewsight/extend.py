"""What a method, a view or a backbone of your own is made from. The names in ``__all__`` are public."""

import os
from typing import TypeVar

from pydantic import ValidationError

from fewsight.core.config import Config
from fewsight.core.errors import FewsightError
from fewsight.core.plugins import KEY, load_plugins
from fewsight.core.timeline import Clock
from fewsight.data.transforms.views import VIEW_CHANGES, ViewChange, ViewsConfig
from fewsight.methods.base import Batch, Criterion, Method, Setup
from fewsight.methods.joint import JointEmbedding
from fewsight.methods.registry import METHODS
from fewsight.nn.backbone import BUILT_IN_KINDS, NETWORKS, BackboneConfig, Network
from fewsight.nn.global_batch import gathered
from fewsight.nn.projectors import mlp
from fewsight.training.recipe import Recipe
from fewsight.workflows.study.spec import CellOptions, Experiment, Study

__all__ = [
    "Batch",
    "Clock",
    "Config",
    "Criterion",
    "JointEmbedding",
    "Method",
    "Network",
    "Setup",
    "ViewChange",
    "gathered",
    "load",
    "mlp",
    "register",
]

KindT = TypeVar("KindT", bound=type)
_REQUIRED_HOOKS = {
    JointEmbedding: "make_criterion",
    Method: "forward",
    ViewChange: "apply",
    Network: "forward",
}
# A method's table stands beside all of these in a recipe or a study file.
_RESERVED_METHOD_NAMES = {KEY, "sgc", "curation", "experiment", "figure"}.union(
    dir(Recipe), *(kind.model_fields for kind in (Recipe, CellOptions, Experiment, Study))
)


def register(kind: KindT) -> KindT:
    """Make a method, a view or a backbone known by its name. Use it as a class decorator."""
    if not (isinstance(kind, type) and issubclass(kind, Method | ViewChange | Network)):
        raise FewsightError(
            f"{getattr(kind, '__name__', kind)} cannot be registered. Put @register on a subclass of Method, "
            "JointEmbedding, ViewChange or Network."
        )
    # A view's settings are its own fields.
    settings = kind if issubclass(kind, ViewChange) else getattr(kind, "config_type", None)
    _check_settings(kind.__name__, settings)
    base, hook = next((base, hook) for base, hook in _REQUIRED_HOOKS.items() if issubclass(kind, base))
    if getattr(kind, hook) is getattr(base, hook):
        raise FewsightError(f"{kind.__name__} has no {hook}(), which every {base.__name__} needs. Add it.")
    if issubclass(kind, Method):
        METHODS.add(kind, _RESERVED_METHOD_NAMES)
    elif issubclass(kind, ViewChange):
        VIEW_CHANGES.add(kind, [*ViewsConfig.model_fields, *dir(ViewsConfig)])
    else:
        NETWORKS.add(kind, [*BUILT_IN_KINDS, *BackboneConfig.model_fields, *dir(BackboneConfig)])
    return kind


def load(*sources: str | os.PathLike[str]) -> None:
    """Import ``.py`` files or modules that register plugins. A file that was edited is loaded again."""
    load_plugins(sources)


def _check_settings(owner: str, settings: object) -> None:
    if not (isinstance(settings, type) and issubclass(settings, Config)):
        raise FewsightError(f"The config_type of {owner} must be a subclass of fewsight.extend.Config.")
    try:
        settings()
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise FewsightError(
            f"The setting {key} of {owner} needs a default that is valid. Give it one."
        ) from None

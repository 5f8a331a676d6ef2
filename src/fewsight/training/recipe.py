"""A recipe: every setting of a training run, and what the user asked for before defaults filled it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import Field, create_model

from fewsight.core.budget import Budget
from fewsight.core.config import Config, Overrides, build_config, check_names, flatten, parse_overrides
from fewsight.core.errors import FewsightError
from fewsight.core.generators import private_initialisation, seeded
from fewsight.core.plugins import KEY, load_plugins
from fewsight.core.recipe_files import read_recipe
from fewsight.core.timeline import Timeline
from fewsight.data.transforms.plugins import VIEW_CHANGES
from fewsight.data.transforms.views import View, ViewsConfig
from fewsight.evaluation.settings import ProbeConfig
from fewsight.methods.base import Method, Setup
from fewsight.methods.joint import JointEmbedding
from fewsight.methods.registry import METHODS, parse_method
from fewsight.methods.sgc import Sgc, SgcConfig
from fewsight.nn.backbone import NETWORKS, Backbone, BackboneConfig
from fewsight.nn.build import backbone_type
from fewsight.training.loop import SpeedConfig
from fewsight.training.optimiser import OptimConfig

DEFAULT_BUDGET = "10m"


class Recipe(Config):
    """:func:`recipe_type` adds a table for the method, and one for its regulariser."""

    method: str = "dino"
    budget: str = DEFAULT_BUDGET
    auto: bool = True
    """Whether unset settings follow the data, device and budget, or keep their published values."""
    whiten: float = Field(0.0, ge=0, le=1)
    """After training, even out the features' variances: not at all at 0, and fully at 1."""
    backbone: BackboneConfig = BackboneConfig()
    views: ViewsConfig = ViewsConfig()
    optim: OptimConfig = OptimConfig()
    probe: ProbeConfig = ProbeConfig()
    speed: SpeedConfig = SpeedConfig()

    @property
    def method_type(self) -> type[Method[Any]]:
        return parse_method(self.method)[0]

    @property
    def method_config(self) -> Any:
        return getattr(self, self.method_type.name)

    def timeline(self, images: int) -> Timeline:
        """For a recipe whose budget is a count."""
        optim = self.optim
        steps = Budget.parse(self.budget).steps(images, optim.batch_size)
        return Timeline(steps, images, optim.batch_size, optim.schedule, optim.decay, optim.replanned)

    def build_method(self, backbone: Backbone, classes: int, seed: int) -> Method[Any]:
        seeding = seeded if self.method_type.is_plugin() else private_initialisation
        with seeding(seed, "method"):
            method = self.method_type(
                self.method_config, Setup(backbone, self.views, classes, self.optim.batch_size)
            )
        sgc: SgcConfig | None = getattr(self, "sgc", None)
        # At β = 0 and α = 1 the regulariser would only cost time.
        if sgc is not None and isinstance(method, JointEmbedding) and (sgc.beta, sgc.alpha) != (0, 1):
            with seeding(seed, "regulariser"):
                method.regulariser = Sgc(sgc, method)
        return method


def recipe_type(method: str) -> type[Recipe]:
    # Cached by class, because a name can come to stand for edited code.
    parsed: tuple[type, bool] = parse_method(method)
    return _recipe_type(*parsed)


@cache
def _recipe_type(kind: type[Method[Any]], with_sgc: bool) -> type[Recipe]:
    tables: dict[str, Any] = {kind.name: (kind.config_type, kind.config_type())}
    if with_sgc:
        tables["sgc"] = (SgcConfig, SgcConfig())
    return create_model("Recipe", __base__=Recipe, **tables)


def recipe_with_plugins(recipe: str | Path) -> dict[str, Any]:
    """The dotted keys of a recipe, once the plugins that it names are loaded."""
    settings = read_recipe(recipe)
    load_plugins(settings.pop(KEY, []), Path(recipe).expanduser().parent)
    return settings


def plugin_versions(settings: Mapping[str, Any]) -> dict[str, str]:
    """Of the code of each plugin that these dotted keys use."""
    views = sorted({key.split(".")[1] for key in settings if key.startswith("views.")})
    return (
        METHODS.versions([str(settings.get("method")).partition("+")[0]])
        | VIEW_CHANGES.versions(views)
        | NETWORKS.versions([str(settings.get("backbone.kind"))])
    )


def raised_versions(settings: Mapping[str, Any]) -> dict[str, int]:
    """Return the versions above 1 of the built-in parts that these dotted keys use.

    Release 0.1.0 stored no versions and is version 1 of everything, so leaving those out keeps its
    identities. Where the keys leave the backbone open, both kinds that may be chosen for it count.
    """
    method, with_sgc = parse_method(str(settings["method"]))
    versions = {f"method {name}": version for name, version in method.built_in_versions().items()}
    if with_sgc:
        versions[f"regulariser {Sgc.name}"] = Sgc.version
    kinds = [str(settings["backbone.kind"])] if "backbone.kind" in settings else ["vit", "conv"]
    for kind in kinds:
        versions[f"backbone {kind}"] = backbone_type(kind).version
    versions["views"] = View.version
    return {part: version for part, version in versions.items() if version > 1}


@dataclass(frozen=True)
class UserSettings:
    method: str
    budget: Budget
    auto: bool
    settings: dict[str, Any]
    """Dotted keys from the recipe, then ``--set``, then flags."""

    @classmethod
    def read(
        cls,
        method: str | None = None,
        recipe: str | Path | None = None,
        budget: str | None = None,
        batch_size: int | None = None,
        overrides: Overrides = None,
    ) -> "UserSettings":
        """Checks every name, so that a slip is caught before any image is read."""
        from_recipe = {} if recipe is None else recipe_with_plugins(recipe)
        flags = {"method": method, "budget": budget, "optim.batch_size": batch_size}
        given = parse_overrides(overrides) | {key: value for key, value in flags.items() if value is not None}
        load_plugins(given.pop(KEY, []))
        if "budget" in given:
            from_recipe.pop("optim.replanned", None)
        settings = from_recipe | given
        name = str(settings.pop("method", "dino")).strip().lower()
        length = Budget.parse(str(settings.pop("budget", DEFAULT_BUDGET)))
        auto = settings.pop("auto", True)
        if not isinstance(auto, bool):
            raise FewsightError(f"The setting auto cannot be {auto!r}. Write true or false, without quotes.")
        kind = recipe_type(name)
        for key in settings:
            table = key.partition(".")[0]
            if table in (*METHODS, "sgc") and table not in kind.model_fields:
                fix = f"{name}+sgc" if table == "sgc" else table
                raise FewsightError(
                    f"The setting '{key}' belongs to {table}, and the method is {name}. "
                    f"Remove it, or use --method {fix}."
                )
        check_names(kind, settings)
        return cls(name, length, auto, _with_named_backbone(settings))

    def method_config(self) -> Any:
        """The method's own table, as far as it was asked for."""
        table = f"{parse_method(self.method)[0].name}."
        own = {key: value for key, value in self.settings.items() if key.startswith(table)}
        return build_config(recipe_type(self.method), {"method": self.method}, own).method_config

    def identity(self) -> dict[str, Any]:
        """What must be the same for a run to carry on."""
        settings = {key: value for key, value in self.settings.items() if not key.startswith("speed.")}
        code = {f"the code of the {plugin}": version for plugin, version in self.plugins().items()}
        raised = raised_versions(self.settings | {"method": self.method})
        versions = {f"the version of the {part}": version for part, version in raised.items()}
        asked = {"method": self.method, "budget": str(self.budget), "auto": self.auto}
        return asked | settings | code | versions

    def plugins(self) -> dict[str, str]:
        return plugin_versions(self.settings | {"method": self.method})


def _with_named_backbone(settings: dict[str, Any]) -> dict[str, Any]:
    """A timm name stands for that architecture; for a plain ViT, for ours with the same sizes."""
    name = settings.get("backbone.name")
    if not name or settings.get("backbone.kind") == "timm":
        return settings
    if "backbone.kind" in settings:
        raise FewsightError("backbone.name sets the kind of backbone. Leave backbone.kind unset.")
    from fewsight.nn.timm_net import plain_vit_settings

    implied = plain_vit_settings(str(name))
    if implied is None:
        return {"backbone.kind": "timm"} | settings
    return flatten({"backbone": implied}) | settings | {"backbone.name": ""}

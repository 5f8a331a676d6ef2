"""Stored identities rest on settings and explicit versions, and never on the shape of the code."""

from pathlib import Path
from typing import Annotated

import pytest
from pydantic_core import to_json

from fewsight.core.config import ADDED_LATER, Config, identity
from fewsight.data.transforms.views import View
from fewsight.methods.dino import Dino
from fewsight.methods.registry import METHODS
from fewsight.methods.sgc import Sgc
from fewsight.nn.backbone import BUILT_IN_KINDS, BackboneConfig
from fewsight.nn.build import backbone_type
from fewsight.nn.conv import ConvNet
from fewsight.training.recipe import UserSettings, raised_versions, recipe_type
from fewsight.workflows.compare.settings import CompareSettings
from fewsight.workflows.study.spec import CellOptions


class Inner(Config):
    width: int = 8
    fit: Annotated[str, ADDED_LATER] = "stretch"


class Outer(Config):
    rate: float = 1e-6
    inner: Inner = Inner()
    table: Annotated[Inner, ADDED_LATER] = Inner()


def test_a_later_key_counts_only_away_from_its_default():
    assert identity(Outer()) == {"rate": 1e-6, "inner": {"width": 8}}
    assert identity(Outer(inner={"fit": "pad"}))["inner"] == {"width": 8, "fit": "pad"}
    assert identity(Outer(table={"width": 9}))["table"] == {"width": 9}
    assert identity(Outer(), exclude=["inner"]) == {"rate": 1e-6}


def test_an_identity_has_the_bytes_that_the_first_release_hashed():
    assert to_json(identity(Outer())) == b'{"rate":1e-6,"inner":{"width":8}}'
    assert to_json(identity(Inner(fit="pad"))).decode() == Inner(fit="pad").model_dump_json()
    assert b'"norm_eps":1e-6' in to_json(identity(BackboneConfig()))


def unmarked_keys(kind, prefix):
    for name, field in kind.model_fields.items():
        if ADDED_LATER in field.metadata:
            continue
        if isinstance(field.annotation, type) and issubclass(field.annotation, Config):
            yield from unmarked_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def hashed_keys():
    first_methods = "dino+sgc ibot simclr byol barlow mae beit aim xtra supervised distil"
    keys = {key for method in first_methods.split() for key in unmarked_keys(recipe_type(method), "")}
    return keys | {*unmarked_keys(CellOptions, "study:"), *unmarked_keys(CompareSettings, "compare:")}


def test_every_key_that_the_first_release_lacked_is_marked():
    first_keys = set(Path(__file__).with_name("first_keys.txt").read_text(encoding="utf-8").split())
    assert hashed_keys() == first_keys, "Mark a new key with ADDED_LATER, and leave the list as it is."


def test_every_built_in_part_states_a_version_of_its_own():
    backbones = [backbone_type(kind) for kind in BUILT_IN_KINDS]
    for part in [*METHODS.built_in.values(), Sgc, View, *backbones]:
        assert type(vars(part).get("version")) is int, part
    assert not any(method.is_plugin() for method in METHODS.built_in.values())


def test_a_subclass_is_a_plugin_whatever_its_module_is_called():
    mine = type("Mine", (Dino,), {"__module__": "fewsight.methods.mine", "name": "mine", "version": "2.0"})
    assert mine.is_plugin()
    assert mine.built_in_versions() == Dino.built_in_versions()


@pytest.mark.parametrize(
    ("part", "name", "users"),
    [
        (Dino, "method dino", {"dino", "dino+sgc", "ibot"}),
        (Sgc, "regulariser sgc", {"dino+sgc"}),
        (ConvNet, "backbone conv", {"dino", "dino+sgc", "ibot"}),
        (View, "views", {"dino", "dino+sgc", "ibot", "mae"}),
    ],
)
def test_a_raised_version_changes_the_identity_of_its_users_alone(monkeypatch, part, name, users):
    kinds = {"dino": "conv", "dino+sgc": "conv", "ibot": "conv", "mae": "vit"}
    requests = {
        method: UserSettings.read(method, overrides={"backbone.kind": kinds[method]}) for method in kinds
    }
    before = {method: request.identity() for method, request in requests.items()}
    monkeypatch.setattr(part, "version", 99)
    assert {method for method in kinds if requests[method].identity() != before[method]} == users
    assert raised_versions({"method": "dino+sgc"})[name] == 99

"""Which kind of backbone a setting implies, and what is said of one that is not used."""

import pytest

from fewsight.core.budget import Budget
from fewsight.core.messages import collect_notices
from fewsight.training.recipe import UserSettings
from fewsight.training.resolving import _backbone_kind


@pytest.mark.parametrize(("given", "kind"), [({}, "conv"), ({"backbone.kind": "timm"}, "timm")])
def test_leaving_out_the_last_stage_implies_no_vit_and_is_named_where_it_does_nothing(given, kind):
    settings = UserSettings("simclr", Budget(2, "steps"), True, given | {"backbone.last_stage": False})
    with collect_notices() as notices:
        assert _backbone_kind(settings) == kind
    assert any("does not use backbone.last_stage" in each for each in notices) == (kind == "conv")

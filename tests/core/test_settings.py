import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.core.command_line import command_line
from fewsight.core.config import build_config, parse_overrides, setting_names
from fewsight.core.errors import FewsightError
from fewsight.core.recipe_files import read_recipe
from fewsight.training.recipe import recipe_type

RECIPE = recipe_type("dino")
TEXT = '# größer\nbudget = "5m"\n\n[optim]\nlr = 0.01\n'


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("optim.lrr=1", "Did you mean 'optim.lr'"),
        ("lr=1", "Did you mean 'optim.lr'"),
        ("views.batch_size=1", "Did you mean 'optim.batch_size'"),
        ("optim.lr", "has no value"),
        ("optim.lr=-1", "optim.lr cannot be -1"),
        ("optim.lr=nan", "optim.lr cannot be nan"),
        ("optim.lr=0,01", "optim.lr cannot be '0,01'"),
        ("optim.lr=true", "optim.lr cannot be True"),
        ("optim.warmup=5m", "like 10epochs"),
        ("views.global_area=[0.9,0.1]", r"global_area must be \[lowest, highest\]"),
    ],
)
def test_a_bad_setting_is_named(item, message):
    with pytest.raises(FewsightError, match=message):
        build_config(RECIPE, [item])


@given(st.sampled_from(list(setting_names(RECIPE))), st.text('01.-[],e%true"{=} \n', max_size=8))
def test_any_value_gives_a_recipe_or_our_own_error(key, text):
    try:
        assert isinstance(build_config(RECIPE, [f"{key}={text}"]), RECIPE)
    except FewsightError as error:
        assert "setting" in str(error)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    (path := tmp_path / "mine.toml").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_recipe(path) == {"budget": "5m", "optim.lr": 0.01}


def test_a_broken_missing_or_mistyped_recipe_is_named(tmp_path):
    (tmp_path / "broken.toml").write_text("[optim]\nlr = 0,01\n")
    for recipe, message in (
        (tmp_path / "broken.toml", "not valid TOML.*line 2"),
        (tmp_path / "absent.toml", "Cannot read"),
        ("dino-tiny-imagnet", "Did you mean 'dino-tiny-imagenet'"),
    ):
        with pytest.raises(FewsightError, match=message):
            read_recipe(recipe)


def test_a_printed_command_gives_back_the_same_words():
    settings = {"backbone.stages": [[8, 1], [16, 2]], "optim.name": "sgd", "views.quarter_turns": True}
    words = shlex.split(
        command_line("run", "my $(data); 'x'", {"out": "-odd", "test": None, "seed": 0}, settings)
    )
    assert words[:7] == ["fewsight", "run", "my $(data); 'x'", "--out", "./-odd", "--seed", "0"]
    assert parse_overrides(words[8::2]) == settings


def test_settings_survive_the_command_line_with_their_spaces():
    settings = {"plugins": ["my lab/a.py"], "backbone.stages": [[8, 1], [16, 1]], "budget": "5m"}
    words = shlex.split(command_line("pretrain", "a", {}, settings))
    assert parse_overrides(words[4::2]) == settings

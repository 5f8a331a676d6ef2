import pytest

import fewsight
from tests.tiny import flags, settings_for


def test_the_proxy_gives_table_8_from_its_inputs(cli):
    inputs = ("--parameters", "632M", "--samples", "2B", "--epochs", 2.5, "--views", 1, "--tokens", 256)
    result = cli("cost", *inputs, "--json").json
    assert result["proxy"]["cost"] == pytest.approx(20.71e22, rel=1e-3)
    assert [round(row["cost"] / 1e22, 1) for row in result["published"]] == [19.3, 1.4, 4.2, 8.0, 20.7, 5.8]


def test_a_recipe_is_costed_counted_and_timed(class_folders, cli, monkeypatch):
    monkeypatch.setattr("fewsight.workflows.cost._SECONDS_TO_TIME", 0.05)
    result = cli(
        "cost",
        class_folders,
        "--method",
        "mae",
        "--budget",
        "10epochs",
        *flags(settings_for("mae")),
        "--json",
    ).json
    assert [result["proxy"][key] for key in ("samples", "epochs", "views", "tokens")] == [36, 10, 1, 16]
    assert result["flops"] == pytest.approx(360 * result["measured"]["counted_flops_per_image"], rel=0.05)
    assert result["seconds"] == pytest.approx(360 / result["measured"]["images_per_second"])


def test_a_published_recipe_is_costed_without_running_it():
    result = fewsight.cost(recipe="dino-tiny-imagenet", samples="100k", measure=False)
    assert (result.proxy.parameters, result.proxy.epochs, result.measured) == (5_388_480, 200, None)
    assert 16e9 < result.flops_per_image < 20e9


@pytest.mark.parametrize(
    ("options", "message"), [({"tokens": 5}, "also needs --parameters"), ({"samples": "many"}, "like 800")]
)
def test_mistakes_are_named(options, message):
    with pytest.raises(fewsight.FewsightError, match=message):
        fewsight.cost(**options)

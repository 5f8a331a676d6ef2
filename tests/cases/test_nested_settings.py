"""Settings that nest without end are refused, with the limit, wherever they come from."""

import pytest

import fewsight

DOTTED = ".".join(["a"] * 3000)
TOO_DEEP = {
    "dotted key": f"{DOTTED} = 1",
    "dotted key too long to parse": ".".join(["a"] * 20_000) + " = 1",
    "quoted parts": " . ".join(['"a b"', "'c'"] * 1500) + " = 1",
    "table": f"[{DOTTED}]",
    "key in an inline table": f"optim = {{{DOTTED} = 1}}",
    "lists": "optim.lr = " + "[" * 3000 + "]" * 3000,
    "lists that can be parsed": "optim.lr = " + "[" * 200 + "]" * 200,
    "inline tables": "optim = " + "{a = " * 3000 + "1" + "}" * 3000,
    "short keys in each other": "optim = " + "{a.a.a.a.a.a.a.a.a.a.a.a.a.a.a.a = " * 100 + "1" + "}" * 100,
}


def refusal(call, *arguments, **options):
    with pytest.raises(Exception) as caught:
        call(*arguments, **options)
    assert caught.type is fewsight.FewsightError
    return str(caught.value)


@pytest.mark.parametrize("form", TOO_DEEP)
def test_a_recipe_or_a_study(form, tmp_path):
    file = tmp_path / "deep.toml"
    file.write_text(TOO_DEEP[form], encoding="utf-8")
    for message in (refusal(fewsight.cost, recipe=file), refusal(fewsight.study, file, dry_run=True)):
        assert "deep.toml is nested more than 32 levels" in message
        assert len(message) < 500


@pytest.mark.parametrize("form", [form for form in TOO_DEEP if form != "table"])
def test_a_setting_on_the_command_line(form):
    assert "more than 32 levels" in refusal(fewsight.cost, settings=[TOO_DEEP[form]])


def test_a_table_in_python_that_holds_itself():
    settings = {}
    settings["optim"] = settings
    assert "more than 32 levels" in refusal(fewsight.cost, settings=settings)


def test_dots_in_comments_and_text_are_no_nesting(tmp_path):
    file = tmp_path / "recipe.toml"
    numbers = ", ".join(["0.1"] * 100)
    lines = [
        "# " + "." * 100,
        "# " + "It is so. " * 100,
        'budget = "5steps"',
        f"probe.sgd_rates = [{numbers}]",
    ]
    file.write_text("\n".join(lines), encoding="utf-8")
    assert "5 steps" in fewsight.cost(recipe=file, measure=False).chosen

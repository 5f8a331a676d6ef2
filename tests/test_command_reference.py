import inspect
import re
from pathlib import Path

import pytest
import typer

import fewsight
from fewsight.cli.app import app

PAGE = (Path(__file__).parent.parent / "docs" / "commands.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", PAGE, re.MULTILINE))
COMMANDS = typer.main.get_command(app).commands


def flags_in(section):
    return set(re.findall(r"--[a-z][\w-]*", SECTIONS[section]))


def flags_of(command):
    words = (word for option in COMMANDS[command].params for word in (*option.opts, *option.secondary_opts))
    return {word for word in words if word.startswith("--")}


def test_there_is_a_section_for_each_command_and_no_other():
    assert SECTIONS.keys() - {"Shared options"} == COMMANDS.keys()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_section_names_its_commands_flags_and_no_others(command):
    assert flags_in(command) <= flags_of(command) <= flags_in(command) | flags_in("Shared options")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_the_options_of_its_function_and_no_others(command):
    options = {option.name for option in COMMANDS[command].params}
    arguments = set(inspect.signature(getattr(fewsight, command)).parameters)
    # `study --seed` sets the key `seeds`, and `report --no-images` is `images=False`.
    spelt_otherwise = {"study": {"seed"}, "report": {"no_images", "images"}}.get(command, set())
    assert options ^ arguments == {"as_json"} | spelt_otherwise


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"study", "report"}))
def test_every_option_reaches_the_function(command, monkeypatch):
    signature = inspect.signature(getattr(fewsight, command))
    given = {option.name: object() for option in COMMANDS[command].params if option.name != "as_json"}

    def check(*arguments, **keywords):
        assert signature.bind(*arguments, **keywords).arguments == given
        raise InterruptedError

    monkeypatch.setattr(fewsight, command, check)
    with pytest.raises(InterruptedError):
        inspect.unwrap(COMMANDS[command].callback)(**given)

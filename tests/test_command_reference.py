import re
from pathlib import Path

import pytest
import typer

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


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"cache"}))
def test_scripts_can_pass_the_common_flags_to_any_command(command):
    assert {"--seed", "--device", "--json"} <= flags_of(command)

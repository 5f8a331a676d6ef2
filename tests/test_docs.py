import re
import tomllib
from pathlib import Path

import pytest
import typer

from fewsight.cli.app import app
from fewsight.core.config import flatten, setting_names
from fewsight.core.recipe_files import built_in_recipes
from fewsight.methods.registry import method_names
from fewsight.training.recipe import recipe_type

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def documented_keys(page):
    """Return the dotted keys that a page's tables name, each under the table that it is listed for."""
    keys = set()
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
        for row in rows:
            # A prefix such as `optim.` heads a whole table, or opens a method's row.
            prefixes = re.findall(r"`([\w-]+\.)`", header[1] + row[1]) or [""]
            keys |= {prefixes[0] + word for word in re.findall(r"`([\w-]+)`", " ".join(row))}
    return keys


def test_every_recipe_and_key_is_documented():
    keys = {key for method in method_names() for key in setting_names(recipe_type(method))}
    documented = documented_keys((ROOT / "docs/recipes.md").read_text("utf-8"))
    # iBOT is said to have the keys of DINO.
    documented |= {key.replace("dino.", "ibot.") for key in documented}
    assert (keys | set(built_in_recipes())) - documented == set()


def documented_defaults(page):
    """Return each dotted key's default, from the column "Default" and the keys in the column before it."""
    defaults = {}
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
        if "Default" not in header:
            continue
        column = header.index("Default")
        for row in rows:
            prefixes = re.findall(r"`([\w-]+\.)`", header[1] + row[1]) or [""]
            keys = [prefixes[0] + key for key in re.findall(r"`(\w+)`", row[column - 1])]
            listed = row[column].replace("`", '"').replace("unset", '"unset"')
            defaults |= zip(keys, tomllib.loads(f"values = [{listed}]")["values"], strict=True)
    return defaults


def as_printed(value):
    if value in (None, "", (), []):
        return "unset"
    if isinstance(value, tuple | list):
        return [as_printed(each) for each in value]
    return float(f"{value:.3g}") if isinstance(value, float) else value


def test_the_documented_defaults_are_the_real_ones():
    real = {}
    for method in method_names():
        real |= flatten(recipe_type(method)().model_dump())
    documented = documented_defaults((ROOT / "docs/recipes.md").read_text("utf-8"))
    inherited = {key.replace("dino.", "ibot."): value for key, value in documented.items()}
    documented = inherited | documented
    assert {key: as_printed(value) for key, value in documented.items()} == {
        key: as_printed(value) for key, value in real.items()
    }


def test_a_key_of_one_table_does_not_document_its_namesake_in_another():
    page = "| `probe.` | Meaning |\n|---|---|\n| `temperature` | kNN |\n\n"
    page += "| Method's table | Keys |\n|---|---|\n| `simclr.` | `hidden` |\n| `byol.` | `outputs` |\n"
    assert documented_keys(page) == {"probe.temperature", "simclr.hidden", "byol.outputs"}


def test_every_option_is_listed_under_its_command_or_as_shared():
    page = (ROOT / "docs/commands.md").read_text("utf-8")
    sections = dict(section.split("\n", 1) for section in page.split("\n## ")[1:])
    for name, command in typer.main.get_command(app).commands.items():
        listed = set(re.findall(r"--[\w-]+", sections[name] + sections["Shared options"]))
        options = {word for each in command.params for word in each.opts if word.startswith("--")}
        assert options - listed == set(), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = (page.parent / (file or page.name)).read_text("utf-8", errors="replace")
        headings = re.findall(r"^#+ (.*)", target, re.MULTILINE)
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings),
        ]

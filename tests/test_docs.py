import re
from pathlib import Path

import pytest

from fewsight.core.config import setting_names
from fewsight.core.recipe_files import built_in_recipes
from fewsight.methods.registry import method_names
from fewsight.workflows.recipe import recipe_type

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_every_recipe_and_key_is_documented():
    named = {
        word.rpartition(".")[2]
        for word in re.findall(r"`([\w.-]+)`", (ROOT / "docs/recipes.md").read_text("utf-8"))
    }
    keys = {key.rpartition(".")[2] for method in method_names() for key in setting_names(recipe_type(method))}
    assert (keys | set(built_in_recipes())) - named == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = (page.parent / (file or page.name)).read_text("utf-8", errors="replace")
        headings = re.findall(r"^#+ (.*)", target, re.MULTILINE)
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings),
        ]

"""Whether an encoder of release 0.1.0 learned from labels, which that release did not record."""

import json
import re
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fewsight.core.files import read_json
from fewsight.core.recipe_files import read_recipe
from fewsight.core.run_folder import ENCODER_WEIGHTS_FILE, RESULT, TRAINED_LAYER_FILE

_SOURCE = re.compile(r"--(?:init|teacher) (\S+)")


def may_have_used_labels(folder: Path, visited: tuple[Path, ...] = ()) -> bool:
    """Tell by the recipes of the encoder, its start and its teacher. One that cannot be found may have."""
    if not (folder / "recipe.toml").is_file():
        # A study's encoder has no recipe, but has a head if it was trained on labels.
        return (folder / TRAINED_LAYER_FILE).is_file()
    settings = read_recipe(folder / "recipe.toml")
    if settings.get("method") == "supervised" or settings.get("distil.label_weight"):
        return True
    visited = (*visited, folder.resolve())
    for source in _own_sources(folder):
        places = (Path(source), folder.resolve().parent / Path(source).name)
        found = [place for place in places if (place / ENCODER_WEIGHTS_FILE).is_file()]
        if not found or found[0].resolve() in visited or may_have_used_labels(found[0], visited):
            return True
    return False


def _own_sources(folder: Path) -> list[str]:
    """Return the start and the teacher as its command names them, unless they are pretrained models."""
    if not (folder / RESULT).is_file():
        return []
    named = _SOURCE.findall(read_json(folder / RESULT).get("command", ""))
    pretrained = []
    # Damaged weights are named when they are loaded.
    with suppress(OSError, SafetensorError), safe_open(folder / ENCODER_WEIGHTS_FILE, "numpy") as file:
        pretrained = json.loads(file.metadata()["fewsight"])["outside"]
    return [source for source in named if source not in pretrained]

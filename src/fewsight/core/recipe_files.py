"""Reading recipes, built in or the user's own, and writing the one that a run resolved to."""

from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import tomli_w

from fewsight.core.config import flatten, parse_toml
from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.messages import notify
from fewsight.core.outputs import write_text
from fewsight.core.text import decode_text


def built_in_recipes(shelf: str = "") -> list[str]:
    """``shelf`` is ``curation`` or ``studies``; by default, those for training."""
    names = (entry.name for entry in (resources.files("fewsight.recipes") / shelf).iterdir())
    return sorted(name.removesuffix(".toml") for name in names if name.endswith(".toml"))


def read_recipe(recipe: str | Path, shelf: str = "") -> dict[str, Any]:
    """The dotted keys of a built-in recipe or a TOML file."""
    return flatten(read_toml(recipe, shelf))


def read_toml(recipe: str | Path, shelf: str = "", kind: str = "recipe") -> dict[str, Any]:
    path = Path(recipe).expanduser()
    try:
        if str(recipe) in built_in_recipes(shelf):
            content = (resources.files("fewsight.recipes") / shelf / f"{recipe}.toml").read_bytes()
        elif path.is_file() or path.suffix or len(path.parts) > 1:
            content = path.read_bytes()
        else:
            raise unknown_name(kind, str(recipe), built_in_recipes(shelf))
        name = f"The {kind} {recipe}"
        return parse_toml(_text(content, name), name)
    except OSError as error:
        raise FewsightError(f"Cannot read the {kind} {recipe}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise FewsightError(
            f"The {kind} {recipe} is not valid TOML: {error}. Write settings like lr = 0.001 or "
            'name = "adamw", under tables like [optim].'
        ) from None


def _text(content: bytes, name: str) -> str:
    """Decode a recipe, and replace the spaces and line ends that editors write and TOML forbids."""
    decoded = decode_text(content)
    if reading := decoded.reading():
        notify(f"{name} is {reading}. If they look wrong, save it as UTF-8.", kind="a recipe's encoding")
    return decoded.text.replace("\N{NO-BREAK SPACE}", " ").replace("\r\n", "\n").replace("\r", "\n")


def write_recipe(path: Path, settings: Mapping[str, Any]) -> None:
    write_text(path, tomli_w.dumps(settings))

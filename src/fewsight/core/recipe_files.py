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


def built_in_recipes(folder: str = "") -> list[str]:
    """Name the built-in recipes: those for training, or those in the folder ``curation`` or ``studies``."""
    names = (entry.name for entry in (resources.files("fewsight.recipes") / folder).iterdir())
    return sorted(name.removesuffix(".toml") for name in names if name.endswith(".toml"))


def built_in_file(name: str, folder: str = "") -> bytes:
    """Return the file of a built-in recipe, with its comments."""
    return (resources.files("fewsight.recipes") / folder / f"{name}.toml").read_bytes()


def read_recipe(recipe: str | Path, folder: str = "") -> dict[str, Any]:
    """Read a built-in recipe or a TOML file, as dotted keys."""
    return flatten(read_toml(recipe, folder))


def read_toml(recipe: str | Path, folder: str = "", kind: str = "recipe") -> dict[str, Any]:
    """Read a built-in recipe or a TOML file, as nested tables. ``kind`` is what messages call it."""
    path = Path(recipe).expanduser()
    try:
        if str(recipe) in built_in_recipes(folder):
            content = built_in_file(str(recipe), folder)
        elif path.is_file() or path.suffix or len(path.parts) > 1:
            content = path.read_bytes()
        else:
            raise unknown_name(kind, str(recipe), built_in_recipes(folder))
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
    """Write resolved settings as TOML."""
    write_text(path, tomli_w.dumps(settings))

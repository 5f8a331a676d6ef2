"""The shell command that a Python call stands for."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fewsight.core.config import Overrides, parse_overrides


def command_line(name: str, data: Any, options: Mapping[str, Any], settings: Overrides = None) -> str:
    """Write the shell command for a call of the public function ``name``.

    Options that are ``None`` are left out, lists repeat their flag, and data in memory show as DATA.
    """
    words = ["fewsight", name, _word(data)]
    for option, value in options.items():
        flag = f"--{option.replace('_', '-')}"
        is_repeated = isinstance(value, list) and option in (
            "protocol",
            "encoder",
            "branch",
            "group",
            "column",
            "min_recall",
            "void",
            "normal",
        )
        items = value if is_repeated else [value]
        for item in items:
            if item is True:
                words.append(flag)
            elif item is not None and item is not False:
                is_path = option not in ("order", "column")
                words += [flag, _word(item) if is_path else str(item)]
    for key, value in parse_overrides(settings).items():
        if value is not None:
            words += ["--set", f"{key}={_literal(value)}"]
    return " ".join(map(quoted_for_windows if os.name == "nt" else shlex.quote, words))


def another_folder(folder: Path) -> str:
    """Return a name for the folder of a repeat of the run in ``folder``."""
    return f"{folder.resolve()}-again" if folder.name in ("", "..") else f"{folder}-again"


def next_folder(folder: Path) -> str:
    """Return a name for the folder of the model after that in ``folder``: ``best-2``, then ``best-3``."""
    name = str(folder.resolve() if folder.name in ("", "..") else folder)
    numbered = re.fullmatch(r"(.+)-([1-9]\d?)", name)
    return f"{numbered[1]}-{int(numbered[2]) + 1}" if numbered else f"{name}-2"


def quoted_for_windows(word: str) -> str:
    """Quote a word for cmd. ``subprocess.list2cmdline`` would leave ``&``, ``|`` and brackets bare."""
    if re.fullmatch(r"[\w.:/\\=+-]+", word):
        return word
    # Backslashes are doubled only before a quote. A doubled quote, unlike \", keeps cmd inside the string.
    escaped = re.sub(r'(\\+)(?="|\Z)', r"\1\1", word).replace('"', '""')
    return f'"{escaped}"'


def _literal(value: Any) -> str:
    """Write a value as TOML, on one line."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_literal, value))}]"
    plain = os.fsdecode(value) if isinstance(value, os.PathLike) else value
    return tomli_w.dumps({"_": plain}).removeprefix("_ = ").strip()


def _word(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        return f"./{text}" if text.startswith("-") else text
    return str(value) if isinstance(value, int | float) else "DATA"

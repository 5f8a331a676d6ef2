"""The shell command that a Python call stands for."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from typing import Any

import tomli_w

from fewsight.core.config import Overrides, parse_overrides


def command_line(name: str, data: Any, options: Mapping[str, Any], settings: Overrides = None) -> str:
    """Options that are ``None`` are left out, lists repeat their flag, and data in memory show as DATA."""
    words = ["fewsight", name, _word(data)]
    for option, value in options.items():
        flag = f"--{option.replace('_', '-')}"
        for item in (
            value if isinstance(value, list) and option in ("protocol", "encoder", "branch") else [value]
        ):
            words += [flag] * item if isinstance(item, bool) else [] if item is None else [flag, _word(item)]
    for key, value in parse_overrides(settings).items():
        if value is not None:
            literal = "".join(tomli_w.dumps({"_": value}).removeprefix("_ = ").split()).replace(",]", "]")
            words += ["--set", f"{key}={literal}"]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _word(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        return f"./{text}" if text.startswith("-") else text
    return str(value) if isinstance(value, int | float) else "DATA"

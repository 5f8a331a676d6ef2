"""A fingerprint of a built-in method's code, by which a study knows that its cells are stale."""

import sys
from functools import cache
from pathlib import Path
from typing import Any

from fewsight.core.code_digest import files_digest
from fewsight.methods.base import Method
from fewsight.methods.registry import parse_method
from fewsight.methods.regularisers.sgc import Sgc

_PARTS = ("fewsight.methods.", "fewsight.nn.")


def code_version(method: str) -> str:
    """Of our files that the method, its bases and their imports lie in. A plugin has a version of its own."""
    parsed: tuple[type, bool] = parse_method(method)
    return _version(*parsed)


@cache
def _version(kind: type[Method[Any]], with_sgc: bool) -> str:
    classes = [base for base in kind.__mro__ if issubclass(base, Method)] + ([Sgc] if with_sgc else [])
    modules = {base.__module__ for base in classes if base.__module__.startswith(_PARTS)}
    imported = (
        getattr(value, "__module__", None) for name in modules for value in vars(sys.modules[name]).values()
    )
    modules |= {name for name in imported if isinstance(name, str) and name.startswith(_PARTS)}
    modules -= {"fewsight.methods.registry"}
    return files_digest(Path(str(sys.modules[name].__file__)) for name in modules)

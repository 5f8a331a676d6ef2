"""The best image model that your budget allows, and an honest answer to how good it is.

The public names are listed in ``__init__.pyi`` and in ``fewsight.extend``; every other submodule is internal.
They load on first use, so that importing fewsight is quick.
"""

import functools
from collections.abc import Callable
from typing import Any

import lazy_loader

from fewsight.core.memory import memory_faults_explained

__version__ = "0.2.0"

_load, _, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    found = _load(name)
    globals()[name] = found if isinstance(found, type) else _as_command(found)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


@functools.cache
def _as_command(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a public function, so that it reports a lack of memory as a ``FewsightError``."""
    command = memory_faults_explained()(function)
    # Pickle looks a function up by its module and name, and must find this very object.
    command.__module__ = __name__
    return command

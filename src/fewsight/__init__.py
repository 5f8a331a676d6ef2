"""The best image encoder your budget allows, and an honest answer to whether it is really better.

The names in ``__all__`` are public; every submodule is internal. They load on first use, so that
importing fewsight is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    pass

_HOMES = {
    "FewsightError": "core.errors",
    "ResultRow": "core.results",
    "Difference": "core.results",
    "run": "workflows.run",
    "demo": "workflows.demo",
    "inspect": "workflows.inspect",
    "pretrain": "workflows.pretrain",
    "embed": "workflows.embed",
    "evaluate": "workflows.evaluate",
    "compare": "workflows.compare",
    "sensitivity": "workflows.sensitivity",
    "predict": "workflows.predict",
    "export": "workflows.export",
    "report": "workflows.report",
    "cost": "workflows.cost",
    "cache": "workflows.cache",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fewsight' has no attribute {name!r}")
    return getattr(import_module(f"fewsight.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

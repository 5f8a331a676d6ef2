"""The best image encoder your budget allows, and an honest answer to whether it is really better.

The names in ``__all__`` are public, as are those of ``fewsight.extend``; every other submodule is internal.
They load on first use, so that importing fewsight is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from fewsight.core.errors import FewsightError
    from fewsight.core.results import Difference, ResultRow, ScoredResult
    from fewsight.workflows.cache import cache
    from fewsight.workflows.compare.api import compare
    from fewsight.workflows.compare.result import CompareResult
    from fewsight.workflows.cost import cost
    from fewsight.workflows.curate.api import curate
    from fewsight.workflows.curate.result import CurateResult
    from fewsight.workflows.demo import demo
    from fewsight.workflows.diversity import Diversity, diversity
    from fewsight.workflows.embed import embed
    from fewsight.workflows.evaluate import evaluate
    from fewsight.workflows.export.api import export
    from fewsight.workflows.inspect.api import InspectResult, inspect
    from fewsight.workflows.predict.api import PredictResult, predict
    from fewsight.workflows.pretrain.api import pretrain
    from fewsight.workflows.pretrain.result import TrainingResult
    from fewsight.workflows.report import report
    from fewsight.workflows.run.api import run
    from fewsight.workflows.run.result import RunResult
    from fewsight.workflows.scaling.api import scaling
    from fewsight.workflows.scaling.result import ScalingResult
    from fewsight.workflows.sensitivity.api import sensitivity
    from fewsight.workflows.sensitivity.result import SensitivityResult
    from fewsight.workflows.sklearn_encoder import SklearnEncoder
    from fewsight.workflows.study.api import study
    from fewsight.workflows.study.result import StudyResult
    from fewsight.workflows.tile.api import TileResult, tile
    from fewsight.workflows.torch_encoder import TorchEncoder

_HOMES = {
    "FewsightError": "core.errors",
    "ResultRow": "core.results",
    "Difference": "core.results",
    "ScoredResult": "core.results",
    "TrainingResult": "workflows.pretrain.result",
    "RunResult": "workflows.run.result",
    "CompareResult": "workflows.compare.result",
    "SensitivityResult": "workflows.sensitivity.result",
    "InspectResult": "workflows.inspect.api",
    "PredictResult": "workflows.predict.api",
    "run": "workflows.run.api",
    "demo": "workflows.demo",
    "inspect": "workflows.inspect.api",
    "pretrain": "workflows.pretrain.api",
    "embed": "workflows.embed",
    "evaluate": "workflows.evaluate",
    "compare": "workflows.compare.api",
    "sensitivity": "workflows.sensitivity.api",
    "predict": "workflows.predict.api",
    "export": "workflows.export.api",
    "report": "workflows.report",
    "cost": "workflows.cost",
    "study": "workflows.study.api",
    "StudyResult": "workflows.study.result",
    "tile": "workflows.tile.api",
    "curate": "workflows.curate.api",
    "diversity": "workflows.diversity",
    "scaling": "workflows.scaling.api",
    "TileResult": "workflows.tile.api",
    "CurateResult": "workflows.curate.result",
    "Diversity": "workflows.diversity",
    "ScalingResult": "workflows.scaling.result",
    "cache": "workflows.cache",
    "SklearnEncoder": "workflows.sklearn_encoder",
    "TorchEncoder": "workflows.torch_encoder",
}

__all__ = [
    "CompareResult",
    "CurateResult",
    "Difference",
    "Diversity",
    "FewsightError",
    "InspectResult",
    "PredictResult",
    "ResultRow",
    "RunResult",
    "ScalingResult",
    "ScoredResult",
    "SensitivityResult",
    "SklearnEncoder",
    "StudyResult",
    "TileResult",
    "TorchEncoder",
    "TrainingResult",
    "cache",
    "compare",
    "cost",
    "curate",
    "demo",
    "diversity",
    "embed",
    "evaluate",
    "export",
    "inspect",
    "predict",
    "pretrain",
    "report",
    "run",
    "scaling",
    "sensitivity",
    "study",
    "tile",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fewsight' has no attribute {name!r}")
    found = getattr(import_module(f"fewsight.{_HOMES[name]}"), name)
    if isinstance(found, type):
        return found
    command = import_module("fewsight.core.memory").memory_faults_explained()(found)
    # Pickle looks a function up by its module and name, and must find this very object.
    command.__module__ = __name__
    return globals().setdefault(name, command)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

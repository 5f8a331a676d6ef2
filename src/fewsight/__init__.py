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
    from fewsight.core.run_result import RunResult
    from fewsight.core.study_record import StudyResult
    from fewsight.core.training_result import TrainingResult
    from fewsight.reporting.compare_record import CompareResult
    from fewsight.reporting.curation_record import CurateResult
    from fewsight.reporting.scaling_record import ScalingResult
    from fewsight.reporting.sensitivity_record import SensitivityResult
    from fewsight.workflows.cache import cache
    from fewsight.workflows.compare import compare
    from fewsight.workflows.cost import cost
    from fewsight.workflows.curate import curate
    from fewsight.workflows.demo import demo
    from fewsight.workflows.diversity import Diversity, diversity
    from fewsight.workflows.embed import embed
    from fewsight.workflows.evaluate import evaluate
    from fewsight.workflows.export import export
    from fewsight.workflows.inspect import InspectResult, inspect
    from fewsight.workflows.predict import PredictResult, predict
    from fewsight.workflows.pretrain import pretrain
    from fewsight.workflows.report import report
    from fewsight.workflows.run import run
    from fewsight.workflows.scaling import scaling
    from fewsight.workflows.sensitivity import sensitivity
    from fewsight.workflows.sklearn_encoder import SklearnEncoder
    from fewsight.workflows.study import study
    from fewsight.workflows.tile import TileResult, tile
    from fewsight.workflows.torch_encoder import TorchEncoder

_HOMES = {
    "FewsightError": "core.errors",
    "ResultRow": "core.results",
    "Difference": "core.results",
    "ScoredResult": "core.results",
    "TrainingResult": "core.training_result",
    "RunResult": "core.run_result",
    "CompareResult": "reporting.compare_record",
    "SensitivityResult": "reporting.sensitivity_record",
    "InspectResult": "workflows.inspect",
    "PredictResult": "workflows.predict",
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
    "study": "workflows.study",
    "StudyResult": "core.study_record",
    "tile": "workflows.tile",
    "curate": "workflows.curate",
    "diversity": "workflows.diversity",
    "scaling": "workflows.scaling",
    "TileResult": "workflows.tile",
    "CurateResult": "reporting.curation_record",
    "Diversity": "workflows.diversity",
    "ScalingResult": "reporting.scaling_record",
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

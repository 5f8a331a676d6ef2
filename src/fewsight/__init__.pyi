# The one list of public names. Type checkers read it, and so does __init__.py, which loads each on first use.

from .core.errors import FewsightError as FewsightError
from .core.results import Difference as Difference
from .core.results import ResultRow as ResultRow
from .core.results import ScoredResult as ScoredResult
from .predictor.predictor import Predictor as Predictor
from .predictor.result import PredictResult as PredictResult
from .workflows.cache import CacheResult as CacheResult
from .workflows.cache import cache as cache
from .workflows.compare.api import compare as compare
from .workflows.compare.result import CompareResult as CompareResult
from .workflows.cost import Cost as Cost
from .workflows.cost import cost as cost
from .workflows.curate.api import curate as curate
from .workflows.curate.result import CurateResult as CurateResult
from .workflows.demo import demo as demo
from .workflows.diversity import Diversity as Diversity
from .workflows.diversity import diversity as diversity
from .workflows.embed import Embedding as Embedding
from .workflows.embed import embed as embed
from .workflows.evaluate.api import evaluate as evaluate
from .workflows.export.api import Exported as Exported
from .workflows.export.api import export as export
from .workflows.inspect.api import InspectResult as InspectResult
from .workflows.inspect.api import inspect as inspect
from .workflows.predict.api import predict as predict
from .workflows.pretrain.api import pretrain as pretrain
from .workflows.pretrain.result import TrainingResult as TrainingResult
from .workflows.report import Redrawn as Redrawn
from .workflows.report import report as report
from .workflows.run.api import run as run
from .workflows.run.result import RunResult as RunResult
from .workflows.scaling.api import scaling as scaling
from .workflows.scaling.result import ScalingResult as ScalingResult
from .workflows.sensitivity.api import sensitivity as sensitivity
from .workflows.sensitivity.result import SensitivityResult as SensitivityResult
from .workflows.sklearn_encoder import SklearnEncoder as SklearnEncoder
from .workflows.study.api import study as study
from .workflows.study.result import StudyResult as StudyResult
from .workflows.tile.api import TileResult as TileResult
from .workflows.tile.api import tile as tile
from .workflows.torch_encoder import TorchEncoder as TorchEncoder

__version__: str

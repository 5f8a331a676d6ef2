"""What splitting, choosing and reporting need to know of a task.

Three forms of the same thing pass through a target. *Labels* are the raw values that the user gave, with
``None`` for an unlabelled image. *y* [n, ...] is the array that they are encoded as. *Scores* [n, ...] are
what a head gives.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.stats.metric import Metric

if TYPE_CHECKING:
    from torch import Tensor

Calibration = Mapping[str, Any]
"""JSON values that were fitted on held-out scores, such as an inverse temperature."""

LabelType: TypeAlias = Literal["text", "int", "float", "bool"]
"""The type that labels had in Python. Those from files are text."""

WHOLE_VIEWS: Mapping[str, Any] = {"views.global_area": (0.9, 1.0)}
"""For labels that a crop would change, as it does a count or which things are in the picture."""


class Target(ABC):
    """A kind of target, with its names if it has any. It holds no image's value."""

    kind: ClassVar[str]
    """Its key in ``TARGETS``, which is stored with a model."""
    noun: ClassVar[str] = "labels"
    """What its labels are, in plain words."""
    metrics: ClassVar[tuple[Metric, ...]]
    """The headline metric comes first."""
    head: ClassVar[str]
    """The name of its default head."""
    layer: ClassVar[str] = "pooled"
    """What that head reads of an encoder: ``pooled`` [n, D] or ``patches`` [n, h, w, D]."""
    reads_patches: ClassVar[bool] = False
    """Whether its head gives a map of each image, from the layers of a ``PatchEncoder``."""
    supervised_method: ClassVar[str | None] = None
    """The training method that can learn from these labels."""
    training_defaults: ClassVar[Mapping[str, Any]] = {}
    """Dotted settings for any training on these labels."""
    fused_head: ClassVar[str | None] = None
    """The head for a few labels on fused features. Without one, ``run`` fuses no encoders."""
    semi_supervised_head: ClassVar[str | None] = None
    """The head that can also learn from unlabelled images."""
    comparison_heads: ClassVar[tuple[str, ...]] = ()
    """The heads that can be tested against shuffled labels, the simplest first."""
    labels_are_names: ClassVar[bool] = False
    """Whether each label is one of ``names``, so that it can be misspelt, or missing from a split."""
    least_gain: ClassVar[float] = 0.0
    """The mean loss must fall by more than this for one candidate to count as better than another."""
    takes_arrays: ClassVar[bool] = False
    """Whether :meth:`recognises` is asked about labels from Python, which then stay as they are."""
    fewest_groups: ClassVar[int] = 0
    """How many separate images or groups it takes to calibrate a model."""

    names: Sequence[str] = ()
    """The names of the classes or outputs, in the order of the scores."""

    @classmethod
    def recognises(cls, labels: Sequence[Any]) -> bool:
        """Return whether to take labels from Python as they are. Otherwise they are read as a table's are."""
        return False

    @classmethod
    def of(cls, labels: Sequence[Any], order: Sequence[str] = ()) -> Self:
        """Return the target of a data set that has these labels, and this ``order`` of grades if any."""
        return cls()

    def with_label_type(self, label_type: LabelType) -> Self:
        """Return this target for labels that were given in that type."""
        return self

    def as_given(self, labels: Sequence[Any]) -> list[Any]:
        """Return labels in the type in which they were given."""
        return list(labels)

    @abstractmethod
    def encode(self, labels: Sequence[Any]) -> np.ndarray:
        """Return y [n, ...]."""

    @abstractmethod
    def losses(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return [n]: each image's loss, by which candidates are ranked. Lower is better."""

    @abstractmethod
    def decide(self, scores: np.ndarray, calibration: Calibration) -> dict[str, Sequence[Any]]:
        """Return the columns of ``predict`` by their titles, each with a JSON value for every image."""

    def calibrate(self, scores: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None) -> Calibration:
        """Return what :meth:`decide` needs, fitted on held-out scores."""
        return {}

    def notify_of_limits(self, calibration: Calibration) -> None:  # noqa: B027  # Most have none.
        """Say what a calibration cannot promise."""

    def metrics_for(self, scores: np.ndarray) -> tuple[Metric, ...]:
        """Return ``metrics``, and any that only the result of :meth:`decision_scores` has."""
        return self.metrics

    def decision_scores(self, scores: np.ndarray, calibration: Calibration) -> np.ndarray:
        """Return the scores with any thresholds folded in, so that metrics judge what is decided."""
        return scores

    def probabilities(self, scores: np.ndarray, calibration: Calibration) -> np.ndarray | None:
        """Return [..., C] calibrated probabilities of ``names``, or ``None`` if the target has none."""
        return None

    def graph_outputs(self, scores: "Tensor", calibration: Calibration) -> dict[str, "Tensor"]:
        """Return the outputs of an exported predictor by their names, which decide as :meth:`decide` does."""
        raise FewsightError(
            f"A model whose target is '{self.kind}' cannot be exported. Leave --with-head out."
        )

    def to_explain(self, scores: "Tensor") -> "Tensor":
        """Return the one number, of an image's scores, for which a heat map shows the evidence."""
        return scores.sum()

    def strata(self, y: np.ndarray) -> np.ndarray:
        """Return [n] integers from 0. Every split takes a like share of each stratum."""
        return np.zeros(len(y), dtype=np.int64)

    def needed_strata(self, y: np.ndarray) -> np.ndarray:
        """Return [n] integers. An image can be predicted only by a head that has met its integer."""
        return self.strata(y) if self.labels_are_names else np.zeros(len(y), dtype=np.int64)

    def stratum_names(self) -> Sequence[str]:
        """Return a few words for each stratum, if they can be named."""
        return ()

    def as_amounts(self, y: np.ndarray) -> np.ndarray:
        """Return [n, K] numbers that a least-squares fit can be tested on, against shuffled labels."""
        raise NotImplementedError

    @property
    def outputs(self) -> int:
        """The width of the layer that a network is trained with."""
        return len(self.names)

    def training_labels(self, y: np.ndarray) -> np.ndarray:
        """Return [n, ...] what :meth:`training_loss` takes."""
        return y

    def training_loss(self, outputs: "Tensor", labels: "Tensor", smoothing: float) -> "Tensor":
        """Return the mean loss of a batch, for a target that has a ``supervised_method``."""
        raise NotImplementedError

    def is_known(self, y: np.ndarray) -> np.ndarray:
        """Return [n] bool: whether a head can learn from each row of ``y``. NaN stands for no label."""
        return ~np.isnan(y).all(axis=tuple(range(1, y.ndim)))

    def predicted_labels(self, scores: np.ndarray) -> list[Any]:
        """Return each image's prediction for a cell of a table, or ``None`` where one cell cannot hold it."""
        return [row.item() if row.size == 1 else None for row in scores]

    @property
    def can_be_learned(self) -> bool:
        """Whether the labels that it was made from leave anything to tell apart."""
        return True

    @property
    def protocols(self) -> tuple[str, ...]:
        """The ways to score a frozen encoder on this target: the values of ``--protocol``.

        A protocol is a head with the layer that it reads, such as ``knn``. Any head's name is one too.
        """
        return (self.head,)

    @property
    def default_protocols(self) -> tuple[str, ...]:
        """Those that are used unless others are asked for."""
        return (self.head,)

    def to_json(self) -> dict[str, Any]:
        """Return what :meth:`from_json` needs, with the ``kind``."""
        return {"kind": self.kind}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Return the target that :meth:`to_json` described."""
        return cls()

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


class Target(ABC):
    """A kind of target, with its names if it has any. It holds no image's value."""

    kind: ClassVar[str]
    """Its key in ``TARGETS``, which is stored with a model."""
    metrics: ClassVar[tuple[Metric, ...]]
    """The headline metric comes first."""
    head: ClassVar[str]
    """The name of its default head."""
    layer: ClassVar[str] = "pooled"
    """What that head reads of an encoder: ``pooled`` [n, D] or ``patches`` [n, h, w, D]."""
    supervised_method: ClassVar[str | None] = None
    """The training method that can learn from these labels."""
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

    names: Sequence[str] = ()
    """The names of the classes or outputs, in the order of the scores."""

    @classmethod
    @abstractmethod
    def recognises(cls, labels: Sequence[Any]) -> bool:
        """Return whether labels that were given from Python are of this kind."""

    @classmethod
    def of(cls, labels: Sequence[Any]) -> Self:
        """Return the target of a data set that has these labels."""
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

    def calibrate(self, scores: np.ndarray, y: np.ndarray) -> Calibration:
        """Return what :meth:`decide` needs, fitted on held-out scores."""
        return {}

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

    def strata(self, y: np.ndarray) -> np.ndarray:
        """Return [n] integers from 0. Every split takes a like share of each stratum."""
        return np.zeros(len(y), dtype=np.int64)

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

"""The classifier that ``run`` and ``compare`` store and ``predict`` uses."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save
from scipy import special

from fewsight.core.errors import FewsightError
from fewsight.core.files import read_json
from fewsight.core.outputs import write_bytes, write_json
from fewsight.data.folds import folds_of, stratified_assignment
from fewsight.encoders.reference_distances import distances_to
from fewsight.heads.calibration import fit_inverse_temperature
from fewsight.heads.linear import LinearModel, fit_linear
from fewsight.heads.stored_probe import StoredProbe
from fewsight.predictor.novelty import OutOfDistribution

DESCRIPTION, ARRAYS = "classifier.json", "classifier.safetensors"
_FOLDS = 10
_ENOUGH_TO_CALIBRATE = 500


def calibrated_linear(
    features: np.ndarray, labels: np.ndarray, classes: int, groups: np.ndarray, seed: int
) -> tuple[LinearModel, float]:
    """A logistic probe on ``features`` [n, D], and its sharpness from out-of-fold predictions."""
    model = fit_linear(features, labels, classes, groups, seed)
    logits = np.zeros((len(labels), classes))
    held_out = np.zeros(len(labels), dtype=bool)
    for train, test in folds_of(stratified_assignment(labels, groups, _FOLDS, seed)):
        if len(train) and held_out.sum() < _ENOUGH_TO_CALIBRATE:
            partial = fit_linear(features[train], labels[train], classes, groups[train], seed, model.penalty)
            logits[test] = partial.logits(features[test])
            # An image whose class the fold never saw says nothing about the finished classifier.
            held_out[test] = np.isin(labels[test], labels[train])
    return model, fit_inverse_temperature(logits[held_out], labels[held_out])


@dataclass(frozen=True)
class Classifier:
    classes: list[str]
    probe: StoredProbe
    inverse_temperature: float
    """The calibrated factor on the probe's logits."""
    novelty: OutOfDistribution
    references: np.ndarray | None = None
    """The classes' reference histograms, for the classical encoder."""

    @classmethod
    def of(
        cls,
        model: LinearModel,
        inverse_temperature: float,
        classes: list[str],
        seen: np.ndarray,
        groups: np.ndarray,
        seed: int,
    ) -> "Classifier":
        """A fitted and calibrated model. ``seen`` [n, D] are the features that count as familiar."""
        probe = StoredProbe("linear", {"weight": model.weight, "bias": model.bias})
        return cls(list(classes), probe, inverse_temperature, OutOfDistribution.fit(seen, groups, seed))

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        """[n, C], in the order of ``classes``."""
        self._check_width(features)
        inputs = features if self.references is None else distances_to(self.references, features)
        return special.softmax(self.inverse_temperature * self.probe.logits(inputs), axis=1)

    def unfamiliar(self, features: np.ndarray) -> np.ndarray:
        """[n] bool: unlike anything seen in training."""
        self._check_width(features)
        return self.novelty.flags(features)

    def _check_width(self, features: np.ndarray) -> None:
        if features.shape[1] != (width := self.novelty.bank.shape[1]):
            raise FewsightError(
                f"The classifier was fitted on {width} features an image, and these have "
                f"{features.shape[1]}. Embed the new images with the same encoder."
            )

    def save(self, folder: Path) -> None:
        arrays = {f"probe.{name}": array for name, array in self.probe.arrays.items()}
        arrays |= {"novelty.bank": self.novelty.bank, "novelty.limits": self.novelty.limits}
        if self.references is not None:
            arrays["references"] = self.references
        write_bytes(folder / ARRAYS, save({name: np.ascontiguousarray(a) for name, a in arrays.items()}))
        write_json(
            folder / DESCRIPTION,
            {"classes": self.classes, "kind": self.probe.kind, "sharpness": self.inverse_temperature},
        )

    @classmethod
    def load(cls, folder: Path) -> "Classifier":
        if not (folder / DESCRIPTION).is_file():
            raise FewsightError(
                f"{folder} holds no classifier. Let `fewsight run` or `fewsight compare --out` finish on "
                "labelled images, and name its folder."
            )
        described = read_json(folder / DESCRIPTION)
        try:
            arrays = load((folder / ARRAYS).read_bytes())
            probe = {
                name.removeprefix("probe."): a for name, a in arrays.items() if name.startswith("probe.")
            }
            return cls(
                described["classes"],
                StoredProbe(described["kind"], probe),
                described["sharpness"],
                OutOfDistribution(arrays["novelty.bank"], arrays["novelty.limits"]),
                arrays.get("references"),
            )
        except (OSError, SafetensorError, KeyError, TypeError) as error:
            raise FewsightError(
                f"The classifier in {folder} is damaged ({error}). Restore it or run again."
            ) from error

"""The papers' probes that are trained in epochs, at the learning rate that does best on validation rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from fewsight.core.seeds import numpy_generator
from fewsight.heads.base import (
    AffineHead,
    Arrays,
    Head,
    LabelledFeatures,
    UnlabelledFeatures,
    split_for_tuning,
)
from fewsight.stats.classification import Accuracy
from fewsight.targets.base import Target

if TYPE_CHECKING:
    import torch

SGD_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
ATTENTIVE_RATES = (0.003, 0.01, 0.03)

_MOMENTUM = 0.9
_REFERENCE_BATCH = 256

HeadT = TypeVar("HeadT", bound=Head)


@dataclass(frozen=True, eq=False, kw_only=True)
class SgdLinearHead(AffineHead):
    """The linear probe of the DINO papers: SGD with momentum, no decay, a cosine schedule, the last epoch."""

    sgd_rates: Sequence[float] = SGD_RATES
    sgd_epochs: int = 100
    batch_size: int = 256
    device: "torch.device | str" = "cpu"
    rate_note: str = ""

    kind = "linear-sgd"

    def fit(
        self,
        train: LabelledFeatures,
        target: Target,
        seed: int,
        validation: LabelledFeatures | None = None,
        unlabelled: UnlabelledFeatures | None = None,
    ) -> Self:
        def train_at(data: LabelledFeatures, rates: Sequence[float], device: "torch.device") -> list[Self]:
            layers = sgd_linear_weights(
                data, len(target.names), rates, self.sgd_epochs, self.batch_size, seed, device
            )
            return [
                replace(self, weight=layer[:, :-1], bias=layer[:, -1], sgd_rates=(rate,))
                for layer, rate in zip(layers, rates, strict=True)
            ]

        fitted: Self
        fitted, note = _at_best_rate(train_at, self.sgd_rates, self.device, train, target, seed, validation)
        return replace(fitted, rate_note=note)

    def untuned(self) -> Self:
        return replace(self, sgd_rates=(_middle(self.sgd_rates),))

    @property
    def note(self) -> str:
        return self.rate_note


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentiveHead(Head):
    """The attentive probe of AIM and XTRA, which reads tokens [n, N, D]."""

    attentive_rates: Sequence[float] = ATTENTIVE_RATES
    attentive_epochs: int = 20
    attentive_heads: int = 16
    batch_size: int = 256
    device: "torch.device | str" = "cpu"
    rate_note: str = ""
    network: Any = field(default=None, repr=False)

    kind = "attentive"

    def fit(
        self,
        train: LabelledFeatures,
        target: Target,
        seed: int,
        validation: LabelledFeatures | None = None,
        unlabelled: UnlabelledFeatures | None = None,
    ) -> Self:
        from fewsight.heads.attentive import train_attentive

        def train_at(data: LabelledFeatures, rates: Sequence[float], device: "torch.device") -> list[Self]:
            networks = train_attentive(
                data,
                len(target.names),
                self.attentive_heads,
                rates,
                self.attentive_epochs,
                self.batch_size,
                seed,
                device,
            )
            return [
                replace(self, network=network, attentive_rates=(rate,))
                for network, rate in zip(networks, rates, strict=True)
            ]

        rates = self.attentive_rates
        fitted: Self
        fitted, note = _at_best_rate(train_at, rates, self.device, train, target, seed, validation)
        return replace(fitted, rate_note=note)

    def scores(self, features: np.ndarray) -> np.ndarray:
        return self.network.logits_in_batches(features, self.batch_size)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        from fewsight.heads.attentive import AttentiveClassifier

        return cls(network=AttentiveClassifier.from_arrays(arrays))

    def as_module(self) -> "torch.nn.Module":
        return self.network

    def untuned(self) -> Self:
        return replace(self, attentive_rates=(_middle(self.attentive_rates),))

    @property
    def note(self) -> str:
        return self.rate_note


def _middle(rates: Sequence[float]) -> float:
    return rates[len(rates) // 2]


def _at_best_rate(
    train_at: Callable[[LabelledFeatures, Sequence[float], "torch.device"], list[HeadT]],
    rates: Sequence[float],
    device: "torch.device | str",
    train: LabelledFeatures,
    target: Target,
    seed: int,
    validation: LabelledFeatures | None,
) -> tuple[HeadT, str]:
    """Choose the rate on validation rows, and return the head trained at it on all rows, with a note."""
    import torch

    from fewsight.core.devices import on_device_or_cpu

    def trained(data: LabelledFeatures, tried: Sequence[float]) -> list[HeadT]:
        return on_device_or_cpu(partial(train_at, data, tried), torch.device(device), "the probe")

    rate = _middle(rates)
    remark = ""
    if len(rates) > 1:
        kept, held = split_for_tuning(train, target, seed, validation)
        if len(held):
            hits = [
                Accuracy().records(head.scores(held.features), held.y).sum() for head in trained(kept, rates)
            ]
            rate = _middle([tried for tried, count in zip(rates, hits, strict=True) if count == max(hits)])
            if rate in (min(rates), max(rates)):
                remark = ", at the edge of those tried"
        else:
            remark = ", untuned: too few images"
    return trained(train, (rate,))[0], f"rate {rate:g}{remark}"


def sgd_linear_weights(
    train: LabelledFeatures,
    classes: int,
    rates: Sequence[float],
    epochs: int,
    batch_size: int,
    seed: int,
    device: "torch.device",
) -> np.ndarray:
    """Return [rates, classes, D + 1]: the weights for each rate, with the bias last.

    All rates train side by side on the same batches, with the gradient written out, because at this
    size autograd would cost more than the arithmetic.
    """
    import torch

    rng = numpy_generator(seed, "sgd probe")
    start = np.hstack([rng.normal(0, 0.01, (classes, train.features.shape[1])), np.zeros((classes, 1))])
    start = start[train.class_ranks(classes)]
    weight = torch.tensor(np.tile(start, (len(rates), 1)), dtype=torch.float32, device=device)
    velocity = torch.zeros_like(weight)
    row_rates = torch.tensor(rates, device=device).repeat_interleave(classes)[:, None]
    peak_rates = row_rates * batch_size / _REFERENCE_BATCH
    y = torch.from_numpy(train.y).to(device)
    one_hot = torch.eye(classes, device=device)

    for epoch in range(epochs):
        if epoch == 0 or train.augmented is not None:
            features = torch.tensor(train.at_epoch(epoch), dtype=torch.float32, device=device)
            inputs = torch.nn.functional.pad(features, (0, 1), value=1)
            del features
        epoch_rates = peak_rates * (1 + math.cos(math.pi * epoch / epochs)) / 2
        for rows in torch.from_numpy(rng.permutation(len(train))).to(device).split(batch_size):
            batch = inputs.index_select(0, rows)
            logits = (weight @ batch.T).view(len(rates), classes, -1)
            # The floor keeps denormal numbers, which are very slow, out of the product below.
            probabilities = logits.sub_(logits.amax(dim=1, keepdim=True)).clamp_(min=-40).softmax(dim=1)
            errors = probabilities.sub_(one_hot[y[rows]].T).flatten(0, 1)
            velocity.addmm_(errors, batch, beta=_MOMENTUM, alpha=1 / len(rows))
            weight.addcmul_(velocity, epoch_rates, value=-1)
    return weight.view(len(rates), classes, -1).cpu().numpy()

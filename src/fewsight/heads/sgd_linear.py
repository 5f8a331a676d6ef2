"""The linear probe of the DINO papers: SGD with momentum, no decay, a cosine schedule, the last epoch."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from fewsight.core.seeds import numpy_generator

_MOMENTUM = 0.9
_REFERENCE_BATCH = 256


def sgd_linear_logits(
    features_at: Callable[[int], np.ndarray],
    labels: np.ndarray,
    queries: np.ndarray,
    classes: int,
    rates: Sequence[float],
    epochs: int,
    batch_size: int,
    seed: int,
    device: torch.device,
) -> np.ndarray:
    """[rates, q, classes]. ``features_at(epoch)`` gives the training features [n, D].

    All rates train side by side on the same batches, with the gradient written out, because at this
    size autograd would cost more than the arithmetic.
    """
    rng, width = numpy_generator(seed, "sgd probe"), queries.shape[1]
    start = np.hstack([rng.normal(0, 0.01, (classes, width)), np.zeros((classes, 1))])
    weight = torch.tensor(np.tile(start, (len(rates), 1)), dtype=torch.float32, device=device)
    velocity = torch.zeros_like(weight)
    peaks = (
        torch.tensor(rates, device=device).repeat_interleave(classes)[:, None] * batch_size / _REFERENCE_BATCH
    )
    targets, identity = torch.from_numpy(labels).to(device), torch.eye(classes, device=device)

    def with_ones(features: np.ndarray) -> torch.Tensor:
        return torch.nn.functional.pad(
            torch.tensor(features, dtype=torch.float32, device=device), (0, 1), value=1
        )

    features = None
    for epoch in range(epochs):
        if (fresh := features_at(epoch)) is not features:
            features, inputs = fresh, with_ones(fresh)
        lrs = peaks * (1 + math.cos(math.pi * epoch / epochs)) / 2
        for rows in torch.from_numpy(rng.permutation(len(labels))).to(device).split(batch_size):
            batch = inputs.index_select(0, rows)
            logits = (weight @ batch.T).view(len(rates), classes, -1)
            # The floor keeps denormal numbers, which are very slow, out of the product below.
            probabilities = logits.sub_(logits.amax(dim=1, keepdim=True)).clamp_(min=-40).softmax(dim=1)
            errors = probabilities.sub_(identity[targets[rows]].T).flatten(0, 1)
            velocity.addmm_(errors, batch, beta=_MOMENTUM, alpha=1 / len(rows))
            weight.addcmul_(velocity, lrs, value=-1)
    return (
        (with_ones(queries) @ weight.T).view(len(queries), len(rates), classes).transpose(0, 1).cpu().numpy()
    )

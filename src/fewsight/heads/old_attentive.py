"""The attentive probe of AIM and XTRA: one learned query pools the token map for a linear classifier.

Departures: the norm uses the training tokens' fixed statistics, not each batch's; and training is
short, on cached tokens or plain crops, without RandAugment and erasing.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fewsight.core.generators import private_initialisation
from fewsight.core.seeds import numpy_generator

_FEWEST_BATCHES = 8
_IMAGES_FOR_STATISTICS = 1024
_FINAL_LR, _WEIGHT_DECAY, _CLIP = 1e-5, 0.1, 3.0


class OldAttentive(nn.Module):
    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, tokens: torch.Tensor, heads: int, classes: int) -> None:
        """``tokens`` [n, N, D] give the statistics of the norm."""
        super().__init__()
        width = tokens.shape[-1]
        self.heads = math.gcd(heads, width)
        self.register_buffer("mean", tokens.mean(dim=(0, 1)))
        self.register_buffer("scale", (tokens.var(dim=(0, 1), correction=0) + 1e-6).rsqrt())
        self.query = nn.Parameter(0.02 * torch.randn(self.heads, 1, width // self.heads))
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.classifier = nn.Linear(width, classes)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """[B, N, D] to logits. With one query, keys and values need never be made for each token."""
        keys, values = (layer.weight.unflatten(0, (self.heads, -1)) for layer in (self.key, self.value))
        directions = (self.query @ keys).squeeze(1) * self.scale * self.query.shape[-1] ** -0.5
        attention = (tokens @ directions.T).mT.softmax(dim=-1)
        pooled = (attention @ tokens - self.mean) * self.scale
        return self.classifier(torch.einsum("bhd,hed->bhe", pooled, values).flatten(1))


def attentive_logits(
    tokens_at: Callable[[int], np.ndarray],
    labels: np.ndarray,
    queries: np.ndarray,
    classes: int,
    rates: Sequence[float],
    epochs: int,
    batch_size: int,
    seed: int,
    device: torch.device,
    heads: int = 16,
) -> np.ndarray:
    """[rates, q, classes]. ``tokens_at(epoch)`` gives the training tokens [n, N, D]."""
    rng, tokens = numpy_generator(seed, "attentive probe"), tokens_at(0)
    sample = torch.from_numpy(tokens[rng.permutation(len(tokens))[:_IMAGES_FOR_STATISTICS]])
    probes = []
    for _ in rates:
        with private_initialisation(seed, "attentive probe"):
            probes.append(OldAttentive(sample, heads, classes).to(device))
    groups = [{"params": probe.parameters()} for probe in probes]
    optimiser = torch.optim.AdamW(groups, weight_decay=_WEIGHT_DECAY, fused=True)
    # A small set would otherwise get too few updates to fit.
    batches = min(len(labels), max(_FEWEST_BATCHES, math.ceil(len(labels) / batch_size)))
    for epoch in range(epochs):
        tokens = tokens_at(epoch) if epoch else tokens
        for index, rows in enumerate(np.array_split(rng.permutation(len(labels)), batches)):
            left = (1 + math.cos(math.pi * (epoch + index / batches) / epochs)) / 2
            batch, targets = (
                torch.from_numpy(tokens[rows]).to(device),
                torch.from_numpy(labels[rows]).to(device),
            )
            optimiser.zero_grad()
            for probe, group, rate in zip(probes, optimiser.param_groups, rates, strict=True):
                group["lr"] = _FINAL_LR + (rate - _FINAL_LR) * left
                functional.cross_entropy(probe(batch), targets).backward()
                nn.utils.clip_grad_norm_(probe.parameters(), _CLIP)
            optimiser.step()
    with torch.no_grad():
        chunks = torch.from_numpy(queries).split(batch_size)
        return np.stack([torch.cat([probe(chunk.to(device)).cpu() for chunk in chunks]) for probe in probes])

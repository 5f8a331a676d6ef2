"""The network of the attentive probe of AIM and XTRA: one learned query pools the tokens for a linear layer.

Departures: the norm uses the training tokens' fixed statistics, not each batch's; and training is
short, on cached tokens or plain crops, without RandAugment and erasing.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fewsight.core.generators import private_initialisation
from fewsight.core.seeds import numpy_generator
from fewsight.heads.base import Arrays, LabelledFeatures

_FEWEST_BATCHES = 8
_IMAGES_FOR_STATISTICS = 1024
_FINAL_LR = 1e-5
_WEIGHT_DECAY = 0.1
_MAX_GRADIENT_NORM = 3.0


class AttentiveClassifier(nn.Module):
    """Maps tokens [B, N, D] to logits [B, C]."""

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, tokens: torch.Tensor, heads: int, classes: int) -> None:
        """Make the network. ``tokens`` [n, N, D] give the statistics of its norm."""
        super().__init__()
        width = tokens.shape[-1]
        self.heads = math.gcd(heads, width)
        self.register_buffer("mean", tokens.mean(dim=(0, 1)))
        self.register_buffer("scale", (tokens.var(dim=(0, 1), correction=0) + 1e-6).rsqrt())
        self.query = nn.Parameter(0.02 * torch.randn(self.heads, 1, width // self.heads))
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.classifier = nn.Linear(width, classes)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Return the network whose state these arrays hold."""
        classes, width = arrays["classifier.weight"].shape
        with private_initialisation(0, "attentive probe"):
            network = cls(torch.zeros(1, 1, width), len(arrays["query"]), classes)
        network.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
        return network

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        # With one query, keys and values need never be made for each token.
        keys = self.key.weight.unflatten(0, (self.heads, -1))
        values = self.value.weight.unflatten(0, (self.heads, -1))
        directions = (self.query @ keys).squeeze(1) * self.scale * self.query.shape[-1] ** -0.5
        attention = (tokens @ directions.T).mT.softmax(dim=-1)
        pooled = (attention @ tokens - self.mean) * self.scale
        return self.classifier(torch.einsum("bhd,hed->bhe", pooled, values).flatten(1))

    @torch.no_grad()
    def logits_in_batches(self, tokens: np.ndarray, batch_size: int) -> np.ndarray:
        """Return [n, C] for tokens that need not fit on the device all at once."""
        batches = (tokens[start : start + batch_size] for start in range(0, len(tokens), batch_size))
        logits = [self(torch.tensor(batch, device=self.mean.device)).cpu() for batch in batches]
        return torch.cat(logits).numpy()


def train_attentive(
    train: LabelledFeatures,
    classes: int,
    heads: int,
    rates: Sequence[float],
    epochs: int,
    batch_size: int,
    seed: int,
    device: torch.device,
) -> list[AttentiveClassifier]:
    """Return a trained network for each rate. All start alike and see the same batches."""
    rng = numpy_generator(seed, "attentive probe")
    tokens = train.at_epoch(0)
    sample = torch.from_numpy(tokens[rng.permutation(len(train))[:_IMAGES_FOR_STATISTICS]])
    ranks = torch.from_numpy(train.class_ranks(classes))
    networks = []
    for _ in rates:
        with private_initialisation(seed, "attentive probe"):
            network = AttentiveClassifier(sample, heads, classes)
        for parameter in network.classifier.parameters():
            parameter.data = parameter.data[ranks]
        networks.append(network.to(device))
    parameter_groups = [{"params": network.parameters()} for network in networks]
    optimiser = torch.optim.AdamW(parameter_groups, weight_decay=_WEIGHT_DECAY, fused=True)
    # A small set would otherwise get too few updates to fit.
    batches = min(len(train), max(_FEWEST_BATCHES, math.ceil(len(train) / batch_size)))
    for epoch in range(epochs):
        if epoch:
            tokens = train.at_epoch(epoch)
        for index, rows in enumerate(np.array_split(rng.permutation(len(train)), batches)):
            decay = (1 + math.cos(math.pi * (epoch + index / batches) / epochs)) / 2
            batch = torch.from_numpy(tokens[rows]).to(device)
            y = torch.from_numpy(train.y[rows]).to(device)
            optimiser.zero_grad()
            for network, group, rate in zip(networks, optimiser.param_groups, rates, strict=True):
                group["lr"] = _FINAL_LR + (rate - _FINAL_LR) * decay
                functional.cross_entropy(network(batch), y).backward()
                nn.utils.clip_grad_norm_(network.parameters(), _MAX_GRADIENT_NORM)
            optimiser.step()
    return networks

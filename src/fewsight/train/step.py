"""One training step, which either happens whole or not at all."""

import math
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import torch

from fewsight.core import team
from fewsight.core.devices import seeded
from fewsight.core.timeline import Clock
from fewsight.methods.base import Batch, Losses, Method
from fewsight.nn import global_batch
from fewsight.train.batches import BatchFeed
from fewsight.train.optimiser import OptimConfig, apply_schedules, build_optimiser, clip_gradients


class Trainer:
    def __init__(self, method: Method[Any], feed: BatchFeed, config: OptimConfig, seed: int) -> None:
        """``seed`` decides the network's own draws, such as drop path; the feed has one for the data."""
        self.seed = seed
        self.method, self.feed, self.config = method.to(feed.device).train(), feed, config
        layers = self.method.student.layers()
        for layer in layers[: -config.train_blocks] if config.train_blocks else ():
            for parameter in layer:
                parameter.requires_grad_(False)
        self._backbone = [parameter for layer in layers for parameter in layer if parameter.requires_grad]
        self._is_backbone_frozen: bool | None = None
        self.optimiser = build_optimiser(config, self.method, layers)
        self._parameters = [p for group in self.optimiser.param_groups for p in group["params"]]
        self._buffers = list(self.method.buffers())
        self._saved_buffers = [buffer.clone() for buffer in self._buffers]

    def prepare(self) -> None:
        team.tell("prepare")
        self.method.prepare(lambda step: self.feed.batch(self.method, step), self.seed)

    def step(self, clock: Clock) -> dict[str, float] | None:
        """The step's metrics, or ``None`` if its loss or gradient was not finite and nothing was changed."""
        team.tell("step", clock)
        part = team.own_rows(self.feed.batch_size)
        with global_batch.spread_over_processes(part.stop - part.start):
            return self._step(clock, part)

    def _step(self, clock: Clock, part: slice) -> dict[str, float] | None:
        rates = apply_schedules(self.optimiser, self.config, clock)
        self._freeze_backbone(clock.within(self.config.freeze_backbone))
        # Batch norm statistics and tallies move in the forward pass, so a bad step has to put them back.
        _copy(self._saved_buffers, self._buffers)
        losses = self.backward(self.feed.batch(self.method, clock.step, part), clock)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        global_batch.average_gradients([*gradients, *losses.values()])
        measured = {
            "loss": torch.stack(list(losses.values())).sum(),
            "gradient_norm": clip_gradients(gradients, self.config),
            **{f"loss_{name}": loss for name, loss in losses.items() if len(losses) > 1},
        }
        metrics = dict(zip(measured, torch.stack(list(measured.values())).tolist(), strict=True))
        if not all(map(math.isfinite, metrics.values())):
            _copy(self._buffers, self._saved_buffers)
            return None
        # Without a gradient, not with a zero one, a parameter gets no decay and no optimiser state.
        for parameter in self.method.frozen(clock):
            parameter.grad = None
        self.optimiser.step()
        with torch.no_grad():
            readings = self.method.after_step(clock)
        return metrics | rates | {name: float(value) for name, value in readings.items()}

    def _freeze_backbone(self, is_frozen: bool) -> None:
        """A layer that does not learn keeps its batch statistics too, in the teacher as in the student."""
        if is_frozen == self._is_backbone_frozen:
            return
        self._is_backbone_frozen = is_frozen
        for parameter in self._backbone:
            parameter.requires_grad_(not is_frozen)
        for norm, kept in zip(self.method.student.modules(), self.method.encoder().modules(), strict=True):
            if isinstance(norm, torch.nn.BatchNorm2d) and norm.affine:
                norm.training = kept.training = norm.weight.requires_grad

    def backward(self, batch: Batch, clock: Clock) -> Losses:
        """Leave the batch's gradient on the parameters, going through it in ``accumulate`` pieces."""
        self.optimiser.zero_grad()
        pieces = min(max(1, self.config.accumulate), len(batch))
        totals: Losses = {}
        with seeded(self.seed, "step", clock.step):
            for start, stop in pairwise(len(batch) * piece // pieces for piece in range(pieces + 1)):
                with (
                    torch.autocast(self.feed.device.type, torch.bfloat16, self.config.precision == "bf16"),
                    global_batch.GlobalBatchNorm() if global_batch.is_spread() else nullcontext(),
                ):
                    losses = self.method(batch.part(slice(start, stop)), clock)
                share = (stop - start) / len(batch)
                (share * torch.stack(list(losses.values())).sum()).backward()
                totals = {name: totals.get(name, 0) + share * loss.detach() for name, loss in losses.items()}
        return totals


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)

"""Takes one training step, which either happens whole or not at all."""

from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from fewsight.core import distributed
from fewsight.core.errors import FewsightError
from fewsight.core.generators import private_generator, seeded
from fewsight.core.memory import is_out_of_memory
from fewsight.core.messages import notify
from fewsight.core.timeline import Clock
from fewsight.methods.base import Batch, Losses, Method, Scalars
from fewsight.nn import global_batch
from fewsight.nn.ops.compiling import Compilation, compiled_as, is_compiler_error
from fewsight.training.batches import BatchFeed
from fewsight.training.checkpoint import TrainingState, read_checkpoint, write_checkpoint
from fewsight.training.optimiser import OptimConfig, apply_schedules, build_optimiser, clip_gradients

Metrics = dict[str, float]
"""One line of the metrics log."""


class Trainer:
    """A method with its batches and its optimiser."""

    def __init__(
        self,
        method: Method[Any],
        feed: BatchFeed,
        config: OptimConfig,
        seed: int,
        compilation: Compilation = "off",
    ) -> None:
        """``seed`` decides the network's own draws, such as drop path. The feed has one for the data."""
        self.method = method.to(feed.device).train()
        self.feed = feed
        self.config = config
        self.seed = seed
        self.compilation = compilation
        layers = self.method.student.layers()
        if config.train_blocks:
            for layer in layers[: -config.train_blocks]:
                for parameter in layer:
                    parameter.requires_grad_(False)
        self._backbone = [parameter for layer in layers for parameter in layer if parameter.requires_grad]
        self._is_backbone_frozen: bool | None = None
        self.optimiser = build_optimiser(config, self.method, layers)
        self._parameters = [p for group in self.optimiser.param_groups for p in group["params"]]
        self._buffers = list(self.method.buffers())
        self._saved_buffers = [buffer.clone() for buffer in self._buffers]

    def prepare(self) -> None:
        """Let the method fit whatever it needs from the images, before the first step."""
        self.method.prepare(lambda step: self.feed.batch(self.method, step), self.seed)

    def save_checkpoint(self, folder: Path, state: TrainingState) -> None:
        """Store the weights, the optimiser and ``state`` in ``folder``."""
        write_checkpoint(folder, self.method, self.optimiser, state)

    def load_checkpoint(self, folder: Path) -> TrainingState:
        """Restore what :meth:`save_checkpoint` stored."""
        return read_checkpoint(folder, self.method, self.optimiser)

    def step(self, clock: Clock) -> Metrics | None:
        """Take a step and return its metrics. If it is not finite, change nothing and return ``None``."""
        rows = distributed.own_rows(self.feed.batch_size)
        rates = apply_schedules(self.optimiser, self.config, clock)
        self._freeze_backbone(clock.within(self.config.freeze_backbone))
        # Batch norm statistics and tallies move in the forward pass, so a bad step has to put them back.
        _copy(self._saved_buffers, self._buffers)
        with distributed.collective_work(), global_batch.sharded(rows.stop - rows.start):
            losses = self._backward_with_retries(clock, rows)
            gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
            global_batch.all_reduce_mean_([*gradients, *losses.values()])
            scalars = {
                "loss": torch.stack(list(losses.values())).sum(),
                "gradient_norm": clip_gradients(gradients, self.config),
            }
            if len(losses) > 1:
                scalars |= {f"loss_{name}": loss for name, loss in losses.items()}
            if not torch.stack(list(scalars.values())).isfinite().all():
                _copy(self._buffers, self._saved_buffers)
                return None
            scalars |= self._update(clock)
        return {name: float(value) for name, value in scalars.items()} | rates

    def backward(self, batch: Batch, clock: Clock) -> Losses:
        """Leave the batch's gradient on the parameters, summed over ``accumulate`` micro-batches."""
        self.optimiser.zero_grad()
        count = min(max(1, self.config.accumulate), len(batch))
        bounds = [len(batch) * index // count for index in range(count + 1)]
        is_distributed = global_batch.is_distributed()
        is_own_code = self.method.student.is_own_code and not self.method.is_plugin()
        seeding = private_generator if is_own_code else seeded
        totals: Losses = {}
        with seeding(self.seed, "step", clock.step):
            for start, stop in pairwise(bounds):
                with (
                    torch.autocast(self.feed.device.type, torch.bfloat16, self.config.precision == "bf16"),
                    global_batch.GlobalBatchNorm() if is_distributed else nullcontext(),
                    global_batch.sharded(stop - start) if is_distributed else nullcontext(),
                ):
                    losses = self.method(batch.part(slice(start, stop)), clock)
                share = (stop - start) / len(batch)
                (share * torch.stack(list(losses.values())).sum()).backward()
                totals = {name: totals.get(name, 0) + share * loss.detach() for name, loss in losses.items()}
        return totals

    @torch.no_grad()
    def _update(self, clock: Clock) -> Scalars:
        """Apply the gradients, and then the method's own updates, such as that of an EMA teacher."""
        # A zero gradient would still bring weight decay and optimiser state.
        for parameter in self.method.frozen(clock):
            parameter.grad = None
        try:
            self.optimiser.step()
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            # Some weights may have moved already, so the step cannot be tried again.
            raise _out_of_memory("a smaller backbone, or optim.train_blocks to train less of it") from error
        return self.method.after_step(clock)

    def _backward_with_retries(self, clock: Clock, rows: slice) -> Losses:
        while True:
            try:
                with compiled_as(self.compilation):
                    return self.backward(self.feed.batch(self.method, clock.step, rows), clock)
            except Exception as error:
                if is_out_of_memory(error):
                    self._use_less_memory(error)
                elif self._can_compile_less(error):
                    self._compile_less(error)
                else:
                    raise
            self.optimiser.zero_grad()
            _copy(self._buffers, self._saved_buffers)
            if self.feed.device.type == "cuda":
                torch.cuda.empty_cache()

    def _can_compile_less(self, error: Exception) -> bool:
        # Other processes could not follow a second try.
        return self.compilation != "off" and distributed.size() == 1 and is_compiler_error(error)

    def _compile_less(self, error: Exception) -> None:
        self.compilation = "on" if self.compilation == "graphs" else "off"
        cause = str(error).strip().splitlines()[0]
        notify(
            f"Compiling failed ({cause}), so speed.compile is now {self.compilation}.",
            kind="compiling failed",
        )

    def _use_less_memory(self, error: Exception) -> None:
        """Move the images off the device, or else halve the micro-batches. Raise if neither can be done."""
        is_alone = distributed.size() == 1
        micro_batches = max(1, self.config.accumulate)
        if is_alone and self.feed.resident is not None:
            self.feed.resident = None
            notify(
                "The device ran out of memory, so the images now stay on the host.",
                kind="images kept off the GPU",
            )
        elif is_alone and not self.method.couples_batch() and micro_batches < self.feed.batch_size:
            self.config = self.config.model_copy(update={"accumulate": 2 * micro_batches})
            notify(
                f"The device ran out of memory, so each batch is now {2 * micro_batches} micro-batches.",
                kind="batches split to save memory",
            )
        else:
            raise _out_of_memory("a smaller --batch-size or backbone") from error

    def _freeze_backbone(self, is_frozen: bool) -> None:
        """Stop or start the backbone's learning. A frozen batch norm keeps its statistics too."""
        if is_frozen == self._is_backbone_frozen:
            return
        self._is_backbone_frozen = is_frozen
        for parameter in self._backbone:
            parameter.requires_grad_(not is_frozen)
        # The encoder that is kept may be an EMA teacher, whose layers follow the student's in this too.
        for norm, kept in zip(self.method.student.modules(), self.method.encoder().modules(), strict=True):
            if isinstance(norm, torch.nn.BatchNorm2d) and norm.affine:
                norm.training = kept.training = norm.weight.requires_grad


def _out_of_memory(remedy: str) -> FewsightError:
    return FewsightError(
        f"The device ran out of memory. Free it and repeat the command, or start a new run with {remedy}."
    )


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)

"""One training step, which either happens whole or not at all."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import torch

from fewsight.core import distributed
from fewsight.core.errors import FewsightError
from fewsight.core.generators import private_generator, seeded
from fewsight.core.memory import is_out_of_memory
from fewsight.core.messages import notify
from fewsight.core.timeline import Clock
from fewsight.methods.base import Batch, Losses, Method, Readings
from fewsight.nn import global_batch
from fewsight.nn.ema import step_is_good
from fewsight.nn.ops.compiling import Compilation, compiled_as, is_compiler_error
from fewsight.training.batches import BatchFeed
from fewsight.training.optimiser import OptimConfig, apply_schedules, build_optimiser, clip_gradients

Metrics = dict[str, float]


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
        self.compilation: Compilation = "off"
        # Only the fused AdamW can skip an update without the host's help.
        self.runs_ahead = feed.device.type == "cuda" and config.name == "adamw"

    def prepare(self) -> None:
        distributed.broadcast_message("prepare")
        self.method.prepare(lambda step: self.feed.batch(self.method, step), self.seed)

    def step(self, clock: Clock) -> Metrics | None:
        """The step's metrics, or ``None`` if its loss or gradient was not finite and nothing was changed."""
        return self.launch(clock)()

    def launch(self, clock: Clock) -> Callable[[], Metrics | None]:
        """Take the step, and return a reader of its metrics. With ``runs_ahead``, only that waits for it."""
        distributed.broadcast_message("step", clock)
        part = distributed.own_rows(self.feed.batch_size)
        rates = apply_schedules(self.optimiser, self.config, clock)
        self._freeze_backbone(clock.within(self.config.freeze_backbone))
        # Batch norm statistics and tallies move in the forward pass, so a bad step has to put them back.
        _copy(self._saved_buffers, self._buffers)
        with distributed.in_step(), global_batch.spread_over_processes(part.stop - part.start):
            losses = self._backward_by_any_means(clock, part)
            gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
            global_batch.average_gradients([*gradients, *losses.values()])
            measured = {
                "loss": torch.stack(list(losses.values())).sum(),
                "gradient_norm": clip_gradients(gradients, self.config),
                **{f"loss_{name}": loss for name, loss in losses.items() if len(losses) > 1},
            }
            is_good = torch.stack(list(measured.values())).isfinite().all()
            if not self.runs_ahead and not is_good:
                _copy(self._buffers, self._saved_buffers)
                return lambda: None
            readings = self._update(clock, is_good if self.runs_ahead else None)
        read = _sent_to_host({"is_good": is_good, **measured, **readings})

        def metrics() -> Metrics | None:
            values = read()
            return values | rates if values.pop("is_good") else None

        return metrics

    @torch.no_grad()
    def _update(self, clock: Clock, is_good: torch.Tensor | None) -> Readings:
        """With ``is_good``, the device itself leaves everything as it was if that is false."""
        # Without a gradient, not with a zero one, a parameter gets no decay and no optimiser state.
        for parameter in self.method.frozen(clock):
            parameter.grad = None
        vars(self.optimiser)["found_inf"] = None if is_good is None else (~is_good).float()
        try:
            self.optimiser.step()
        except (MemoryError, RuntimeError) as error:
            # Some weights may have moved already, so the step cannot be tried again.
            if is_out_of_memory(error):
                raise _out_of_memory(
                    "a smaller backbone, or optim.train_blocks to train less of it"
                ) from error
            raise
        token = step_is_good.set(is_good)
        try:
            readings = self.method.after_step(clock)
        finally:
            step_is_good.reset(token)
        for buffer, saved in (
            zip(self._buffers, self._saved_buffers, strict=True) if is_good is not None else ()
        ):
            buffer.copy_(saved.where(~is_good, buffer))  # type: ignore[operator]
        return readings

    def _backward_by_any_means(self, clock: Clock, part: slice) -> Losses:
        while True:
            try:
                with compiled_as(self.compilation):
                    return self.backward(self.feed.batch(self.method, clock.step, part), clock)
            except Exception as error:
                self._give_way(error)
            self.optimiser.zero_grad()
            _copy(self._buffers, self._saved_buffers)
            if self.feed.device.type == "cuda":
                torch.cuda.empty_cache()

    def _give_way(self, error: Exception) -> None:
        """Drop a speed-up that failed, or use less memory. Other processes could not follow a second try."""
        is_alone, pieces = distributed.size() == 1, max(1, self.config.accumulate)
        if not is_out_of_memory(error):
            if self.compilation == "off" or not is_alone or not is_compiler_error(error):
                raise error
            self.compilation = "on" if self.compilation == "graphs" else "off"
            notify(
                f"Compiling failed ({str(error).strip().splitlines()[0]}), so speed.compile is now "
                f"{self.compilation}.",
                kind="compiling failed",
            )
        elif is_alone and self.feed.resident is not None:
            self.feed.resident = None
            notify(
                "The device ran out of memory, so the images now stay on the host.",
                kind="images kept off the GPU",
            )
        elif is_alone and not self.method.couples_batch() and pieces < self.feed.batch_size:
            self.config = self.config.model_copy(update={"accumulate": 2 * pieces})
            notify(
                f"The device ran out of memory, so each batch now goes through in {2 * pieces} pieces.",
                kind="batches split to save memory",
            )
        else:
            raise _out_of_memory("a smaller --batch-size or backbone") from error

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
        is_own_code = self.method.student.config.is_own_network and not self.method.is_plugin()
        seeding = private_generator if is_own_code else seeded
        with seeding(self.seed, "step", clock.step):
            for start, stop in pairwise(len(batch) * piece // pieces for piece in range(pieces + 1)):
                with (
                    torch.autocast(self.feed.device.type, torch.bfloat16, self.config.precision == "bf16"),
                    global_batch.GlobalBatchNorm() if global_batch.is_distributed() else nullcontext(),
                    global_batch.spread_over_processes((stop - start) * global_batch.is_distributed()),
                ):
                    losses = self.method(batch.part(slice(start, stop)), clock)
                share = (stop - start) / len(batch)
                (share * torch.stack(list(losses.values())).sum()).backward()
                totals = {name: totals.get(name, 0) + share * loss.detach() for name, loss in losses.items()}
        return totals


def _out_of_memory(remedy: str) -> FewsightError:
    return FewsightError(
        f"The device ran out of memory. Free it and repeat the command, or start a new run with {remedy}."
    )


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _sent_to_host(scalars: Readings) -> Callable[[], Metrics]:
    """On CUDA: in one copy, and reading it does not wait for any later step."""
    if not (names := [name for name, value in scalars.items() if value.is_cuda]):
        return lambda: {name: float(value) for name, value in scalars.items()}
    copied = torch.stack([scalars[name].float() for name in names]).to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(scalars[names[0]].device).record_event()

    def read() -> Metrics:
        arrived.synchronize()
        return {
            name: float(value) for name, value in (scalars | dict(zip(names, copied, strict=True))).items()
        }

    return read

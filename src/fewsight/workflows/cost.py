"""``cost``: what a recipe costs by the XTRA supplement's proxy, in FLOPs, and on this machine.

The cost proxy of the supplement to "Sample- and Parameter-Efficient Auto-Regressive Image Models".
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import computed_field

from fewsight.core.config import Overrides, build_config
from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices, notify
from fewsight.core.numbers import parse_count
from fewsight.core.results import Record, Result
from fewsight.data.loading import Data, load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.methods.base import Method
from fewsight.nn.build import build_backbone
from fewsight.training.defaults import DataFacts
from fewsight.training.measuring import counted_flops, peak_memory
from fewsight.training.pacing import seconds_per_step
from fewsight.training.recipe import Recipe, UserSettings
from fewsight.training.resolving import resolve
from fewsight.training.setup import Training, describe

_ASSUMED = DataFacts(images=10_000, side=64, bands=3, is_framed=True)
_ASSUMED_CLASSES = 10
_SECONDS_TO_TIME = 2.0
_MOST_FLOPS_IN_A_CPU_TRIAL = 2e11


class ProxyCost(Record):
    """Parameters · samples · epochs · views² · tokens².

    It is no FLOP count: real cost is linear in views and nearly so in tokens, and the proxy ignores
    local crops, teachers, decoders and dropped tokens.
    """

    name: str
    parameters: float
    samples: float
    epochs: float
    views: float
    tokens: float

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cost(self) -> float:
        return self.parameters * self.samples * self.epochs * self.views**2 * self.tokens**2


TABLE_8 = [
    ProxyCost(name="DINO", parameters=85e6, samples=1.2e6, epochs=800, views=2, tokens=768),
    ProxyCost(name="iBOT", parameters=307e6, samples=1.2e6, epochs=250, views=2, tokens=196),
    ProxyCost(name="BEiT", parameters=307e6, samples=14e6, epochs=150, views=1, tokens=256),
    ProxyCost(name="MAE", parameters=632e6, samples=1.2e6, epochs=1600, views=1, tokens=256),
    ProxyCost(name="AIM", parameters=632e6, samples=2e9, epochs=2.5, views=1, tokens=256),
    ProxyCost(name="XTRA", parameters=632e6, samples=14e6, epochs=100, views=1, tokens=256),
]


class Measured(Record):
    """From real steps on this machine."""

    batch_size: int
    counted_flops_per_image: float
    images_per_second: float
    peak_memory_bytes: int


class Cost(Result):
    proxy: ProxyCost
    published: list[ProxyCost] = TABLE_8
    """The supplement's Table 8, worked out from its inputs."""
    chosen: str = ""
    flops_per_image: float | None = None
    """Analytic: two for each multiply-add, over all views, forward and backward, with teacher and heads."""
    flops: float | None = None
    seconds: float | None = None
    """Of training steps, at the measured speed."""
    measured: Measured | None = None


def cost(
    data: Data | None = None,
    *,
    method: str | None = None,
    recipe: str | Path | None = None,
    budget: str | None = None,
    batch_size: int | None = None,
    parameters: float | str | None = None,
    samples: float | str | None = None,
    epochs: float | str | None = None,
    views: float | str | None = None,
    tokens: float | str | None = None,
    measure: bool = True,
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> Cost:
    """The cost of training on ``data`` or on ``samples`` images; given all five inputs, the proxy alone."""
    given = {"parameters": parameters, "samples": samples, "epochs": epochs, "views": views, "tokens": tokens}
    inputs = {name: parse_count(name, value) for name, value in given.items() if value is not None}
    if len(inputs) == len(given):
        return Cost(proxy=ProxyCost(name="as given", **inputs))
    if inputs.keys() - {"samples", "epochs"}:
        missing = ", ".join(f"--{name}" for name in given if name not in inputs)
        raise FewsightError(f"The proxy of your own figures also needs {missing}.")
    budget = f"{inputs['epochs']:f}epochs" if "epochs" in inputs else budget
    request, where = UserSettings.read(method, recipe, budget, batch_size, settings), resolve_device(device)
    if request.method == "distil" and measure:
        raise FewsightError(
            "The time of distil depends on its teacher. Add --no-measure for the student's FLOPs."
        )
    if request.budget.is_time and not measure:
        raise FewsightError("What a time buys has to be measured. Give --budget a count, such as 100epochs.")
    with collect_notices() as notices:
        images = None if data is None else load_images(data)
        facts = _ASSUMED if images is None else DataFacts.of(images, PixelScaling.fit(images))
        facts = replace(facts, images=int(inputs.get("samples", facts.images)))
        if images is None:
            notify(
                f"With no DATA, this is for {facts.images:,} colour images. Change that with --samples.",
                kind="number of images assumed",
            )
        classes = len(images.classes) if images is not None and images.classes else _ASSUMED_CLASSES
        resolved = resolve(request, facts, where)
        with torch.device("meta"):
            model = resolved.build_method(build_backbone(resolved.backbone, facts.bands, seed), classes, seed)
        per_image, batch = 2 * model.macs(), resolved.optim.batch_size
        measured = (
            _measure(request, resolved, facts.bands, classes, per_image, seed, where) if measure else None
        )
        if request.budget.is_time and measured is not None:
            steps = max(1, int(request.budget.amount * measured.images_per_second / batch))
            resolved = resolve(request, facts, where, steps)
    steps = resolved.timeline(facts.images).steps
    return Cost(
        proxy=proxy_cost(resolved, model, facts.images, steps / (facts.images // batch)),
        chosen=describe(resolved, facts.images, where),
        flops_per_image=per_image,
        flops=per_image * steps * batch,
        seconds=None if measured is None else steps * batch / measured.images_per_second,
        measured=measured,
        notices=notices,
    )


def proxy_cost(recipe: Recipe, method: Method[Any], samples: int, epochs: float) -> ProxyCost:
    return ProxyCost(
        name=recipe.method,
        parameters=sum(parameter.numel() for parameter in method.student.parameters()),
        samples=samples,
        epochs=epochs,
        views=min(2, len(method.views)),
        tokens=method.student.token_count(method.views[0].output_size),
    )


def _measure(
    request: UserSettings,
    recipe: Recipe,
    bands: int,
    classes: int,
    per_image: float,
    seed: int,
    device: torch.device,
) -> Measured:
    """On noise: a step costs the same whatever the images show."""
    whole = batch = recipe.optim.batch_size
    if device.type == "cpu" and whole * per_image > _MOST_FLOPS_IN_A_CPU_TRIAL:
        batch = max(2, int(_MOST_FLOPS_IN_A_CPU_TRIAL / per_image))
        notify(
            f"Time and memory are measured at a batch of {batch}, not {whole}, to keep this quick.",
            kind="measured at a smaller batch",
        )
    pieces = math.ceil(recipe.optim.accumulate * batch / whole)
    trial = build_config(
        type(recipe), recipe.model_dump(), {"optim.batch_size": batch, "optim.accumulate": pieces}
    )
    side, names = recipe.views.source_size, [str(code) for code in range(classes)]
    noise = np.random.default_rng(seed).integers(256, size=(batch, side, side, bands), dtype=np.uint8)
    images = load_images((noise, [names[row % classes] for row in range(batch)]))
    with peak_memory(device) as peak:
        trainer = Training.of(request, images, names, seed, device).trainer(trial)
        seconds, memory = seconds_per_step(trainer, _SECONDS_TO_TIME), peak()
    return Measured(
        batch_size=batch,
        counted_flops_per_image=counted_flops(trainer),
        images_per_second=batch / seconds,
        peak_memory_bytes=memory,
    )

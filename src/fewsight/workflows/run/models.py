"""The pretrained models and earlier output folders that a run may use."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.messages import notify
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.windows import window_counts
from fewsight.encoders.base import Encoder
from fewsight.encoders.loading import load_encoder, load_trainable
from fewsight.encoders.model_facts import ModelFacts, describe_model
from fewsight.encoders.network import NetworkEncoder
from fewsight.workflows.run.inputs import RunSettings
from fewsight.workflows.run.plan import Plan


class SizedModel(NamedTuple):
    """A model at one of its input sizes."""

    model: ModelFacts
    size: int

    @property
    def name(self) -> str:
        """What the user knows it by."""
        return f"{self.model.name} at {self.size} px" if self.size else self.model.name

    @property
    def flops(self) -> float:
        """What one image costs."""
        return self.model.flops[self.size]


@dataclass
class ModelLoader:
    """Loads models for the images of one run."""

    settings: RunSettings
    scaling: PixelScaling
    images: ImageDataset
    """The training images."""
    _facts: dict[str, ModelFacts] = field(default_factory=dict, init=False)
    _encoders: dict[tuple[str, int], Encoder] = field(default_factory=dict, init=False)

    def describe(self, spec: str) -> ModelFacts:
        """Return what planning needs to know of a model, or refuse one that cannot be had."""
        if spec not in self._facts:
            facts = describe_model(spec, self.scaling.bands, self.settings.fit)
            if self.settings.fit == "windows" and facts.is_resizable:
                # A smaller window would only take more of them.
                windows = window_counts(self.images.sizes, (facts.size, facts.size)).mean()
                facts = replace(facts, flops={facts.size: facts.flops[facts.size] * float(windows)})
            self._facts[spec] = facts
        return self._facts[spec]

    def available(self, plan: Plan, only_one: bool = False) -> list[ModelFacts]:
        """Return the models that can be had. What was missing at first stays out when a run resumes."""
        specs = self.settings.models
        if only_one and not self.settings.named_models:
            # Even to describe the others takes seconds.
            specs = plan.recall("considered", lambda: self._up_to_the_first_usable(specs))

        def failures_now() -> dict[str, str]:
            failures = {spec: failure_of(self.describe, spec) for spec in specs}
            return {spec: failure for spec, failure in failures.items() if failure}

        failures = plan.recall("unavailable", failures_now)
        for spec, failure in failures.items():
            notify(f"{spec} is left out. {failure}", kind="a pretrained model was left out")
        if specs and len(failures) == len(specs):
            notify(
                "No pretrained model could be had, so the run goes on from scratch.",
                kind="no pretrained model could be used",
            )
        return [self.describe(spec) for spec in specs if spec not in failures]

    def _up_to_the_first_usable(self, specs: list[str]) -> list[str]:
        for count, spec in enumerate(specs, 1):
            is_there = not failure_of(self.describe, spec)
            if is_there and self.describe(spec).parameter_count <= self.settings.max_parameters:
                return specs[:count]
        return specs

    def load(self, source: SizedModel) -> Encoder:
        """Return the model as a frozen encoder. Candidates that share a model share its weights."""
        key = (source.model.name, source.size)
        if key not in self._encoders:
            self._encoders[key] = load_encoder(
                source.model.name, seed=self.settings.seed, images=self.images, **self._options(source)
            )
        return self._encoders[key]

    def load_trainable(self, source: SizedModel) -> NetworkEncoder:
        """Return the model as the start of a training."""
        return load_trainable(source.model.name, **self._options(source))

    def _options(self, source: SizedModel) -> dict[str, Any]:
        return {
            "scaling": self.scaling,
            "device": self.settings.device,
            "bands": self.settings.bands,
            "fit": self.settings.fit,
            "size": source.size if source.model.is_resizable else None,
        }


def failure_of(function: Callable[..., object], *arguments: object) -> str:
    """Call ``function``, and return why it refused, or an empty string. A fault of the machine is raised."""
    try:
        function(*arguments)
    except MachineFault:
        raise
    except FewsightError as error:
        return str(error)
    return ""

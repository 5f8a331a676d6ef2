"""The size and cost of a pretrained model, which planning needs before any weights are loaded."""

from dataclasses import dataclass, replace
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.encoders.base import BASELINES, EACH_CHANNEL, POOLED_PATCHES, pools_patches, sees_each_channel
from fewsight.encoders.loading import is_output_folder, is_pretrained_model, load_encoder
from fewsight.encoders.preprocessing import EIGHT_BIT_COLOUR, checked_fit


@dataclass(frozen=True)
class ModelFacts:
    """What planning needs to know of a pretrained model or an output folder."""

    name: str
    parameter_count: int
    size: int
    """The side of its usual input, or 0 if it has no single size."""
    flops: dict[int, float]
    """For one image, at each size that is worth running, largest first."""
    is_trainable: bool
    is_resizable: bool
    """Whether :func:`load_encoder` takes another ``size``."""
    can_be_quantised: bool = False
    is_convolutional: bool = False
    """Whether it is a pretrained model that is known to be no plain ViT."""

    def on_each_of(self, channels: int) -> "ModelFacts":
        """Return the facts of this model when it sees each of so many channels by itself."""
        flops = {size: channels * needed for size, needed in self.flops.items()}
        return replace(self, name=self.name + EACH_CHANNEL, flops=flops, is_trainable=False)

    def with_pooled_patches(self, flops: dict[int, float]) -> "ModelFacts":
        """Return the facts of this model under ``@patches``, at sizes that cost these ``flops``."""
        return replace(
            self, name=self.name + POOLED_PATCHES, flops=flops, is_trainable=False, can_be_quantised=False
        )

    def largest_size_within(self, flops: float) -> int:
        """Return the largest size at which an image takes no more than ``flops``, or else the smallest."""
        return next((size for size, needed in self.flops.items() if needed <= flops), min(self.flops))


def describe_if_resizable(spec: str | Path, fit: str | None = None, bands: int = 3) -> ModelFacts | None:
    """Return the facts of a model whose input size can be chosen, without its weights, or else ``None``."""
    if not is_pretrained_model(spec):
        return None
    if sees_each_channel(str(spec)):
        facts = describe_if_resizable(str(spec).removesuffix(EACH_CHANNEL))
        return facts and facts.on_each_of(bands)
    if pools_patches(str(spec)):
        facts = describe_if_resizable(str(spec).removesuffix(POOLED_PATCHES), fit, bands)
        return facts and facts.with_pooled_patches(facts.flops)

    from fewsight.encoders.hub.model import HubModel
    from fewsight.nn.build import parameter_count
    from fewsight.nn.flops import inference_flops

    model = HubModel.open(str(spec))
    if model.config is None or not model.can_be_trained_with(checked_fit(fit)):
        return None
    # Grey images are given to the model as colour.
    channels = 3 if bands == 1 else bands
    flops = {config.size: inference_flops(config, channels) for config in model.configs()}
    count = parameter_count(model.config, channels)
    is_vit = model.config.kind == "vit"
    return ModelFacts(
        str(spec),
        count,
        model.config.size,
        flops,
        is_trainable=True,
        is_resizable=True,
        can_be_quantised=is_vit,
        is_convolutional=not is_vit,
    )


def describe_model(spec: str | Path, bands: int = 3, fit: str | None = None) -> ModelFacts:
    """Return the facts of a model for images of this many bands. Weights are fetched only if need be."""
    spec = str(spec)
    if spec in BASELINES:
        raise FewsightError(f"{spec} is a baseline with no weights to train. Name a pretrained model here.")
    if sees_each_channel(spec):
        return describe_model(spec.removesuffix(EACH_CHANNEL)).on_each_of(bands)
    facts = describe_if_resizable(spec, fit, bands)
    if facts is not None:
        return facts
    own_fit = None if is_output_folder(spec) else fit
    encoder = load_encoder(spec, scaling=EIGHT_BIT_COLOUR, device="cpu", fit=own_fit)
    size = 0 if encoder.preprocessing is None else encoder.preprocessing.size[0]
    return ModelFacts(
        spec,
        encoder.parameter_count,
        size,
        {size: encoder.flops},
        encoder.is_trainable,
        is_resizable=False,
        can_be_quantised=encoder.can_be_quantised,
    )

"""A released ViT of transformers, with its own preprocessing, run by our ViT, which is quicker."""

from types import SimpleNamespace

import torch
from PIL import Image

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.hub.parts import Backbone, Hidden, Parts
from fewsight.encoders.hub.released import Released
from fewsight.encoders.hub.source import Source
from fewsight.encoders.hub.transformers import preprocessing_of

_ANY_COLOURS = PixelScaling(low=(0,) * 3, high=(1,) * 3, mean=(0,) * 3, std=(1,) * 3)


class OwnVit(Backbone):
    def forward(self, pixel_values: torch.Tensor) -> Hidden:
        pooled, tokens = self.model(pixel_values)
        return Hidden(tokens, pooled, None)


def load_own_vit(source: Source) -> Parts | None:
    """``None`` for any model, file or size that it cannot take; transformers then says what is wrong."""
    try:
        released = Released.open(source.name)
        preprocessing = preprocessing_of(source, SimpleNamespace(**source.config))
        shapes = {
            preprocessing.apply([Image.new("RGB", size)])["pixel_values"].shape
            for size in ((40, 60), (90, 30))
        }
        if len(shapes) > 1 or len(set(shape := shapes.pop()[2:])) > 1:
            return None
        return Parts(
            preprocessing,
            OwnVit(released.encoder(shape[0], _ANY_COLOURS, None, torch.device("cpu")).backbone),
            "cls",
        )
    except MachineFault:
        raise
    except FewsightError:
        return None

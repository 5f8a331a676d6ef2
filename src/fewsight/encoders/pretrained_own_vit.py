"""A released ViT of transformers, with its own preprocessing, run by our ViT, which is quicker."""

from types import SimpleNamespace

import torch
from PIL import Image

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.data.scaling import PixelScaling
from fewsight.encoders.pretrained_parts import Backbone, Hidden, Parts
from fewsight.encoders.pretrained_source import Source
from fewsight.encoders.pretrained_transformers import preprocessing_of
from fewsight.encoders.released import Released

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

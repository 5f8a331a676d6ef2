"""timm models, with the preprocessing in their pretrained config."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import timm
import torch
from PIL import Image
from torch import Tensor, nn

from fewsight.core.errors import FewsightError
from fewsight.encoders.hub.parts import Backbone, Hidden, Parts, Preprocessing, positions
from fewsight.encoders.hub.source import Source, unfitting_weights


class TimmBackbone(Backbone):
    def forward(self, pixel_values: Tensor) -> Hidden:
        states = self.model.forward_features(pixel_values)
        head = self.model.forward_head(states)
        if states.ndim == 4:
            channels_last = getattr(self.model, "output_fmt", "") == "NHWC"
            return Hidden(states.flatten(1, 2) if channels_last else positions(states), None, head)
        has_cls = getattr(self.model, "cls_token", None) is not None
        prefix = getattr(self.model, "num_prefix_tokens", int(has_cls))
        return Hidden(states[:, prefix:], states[:, 0] if has_cls else None, head)


@contextmanager
def _missing_keys() -> Iterator[set[str]]:
    """The tensors left unloaded in models built inside the block.

    Without its classifier timm loads loosely, and only logs what was missing.
    """
    missing: set[str] = set()
    with ExitStack() as hooks:

        def watch(parent: nn.Module, _name: str, _child: nn.Module) -> None:
            hooks.enter_context(
                parent.register_load_state_dict_post_hook(lambda _, keys: missing.update(keys.missing_keys))
            )

        hooks.enter_context(nn.modules.module.register_module_module_registration_hook(watch))
        yield missing


def _transformed(
    transform: Callable[[Image.Image], Tensor], mode: str, pictures: Sequence[Image.Image]
) -> dict[str, Tensor]:
    return {"pixel_values": torch.stack([transform(picture.convert(mode)) for picture in pictures])}


def load_timm(source: Source) -> Parts:
    with _missing_keys() as missing:
        model = timm.create_model(source.location, pretrained=True, num_classes=0)
    if missing:
        raise unfitting_weights(source.name, sorted(missing), len(model.state_dict()))
    settings = timm.data.resolve_model_data_config(model)
    if (bands := settings["input_size"][0]) not in (1, 3):
        raise FewsightError(f"The encoder '{source.name}' takes {bands} bands. Name one for grey or colour.")
    transform = timm.data.create_transform(**settings, is_training=False)
    apply = partial(_transformed, transform, "RGB" if bands == 3 else "L")
    preprocessing = Preprocessing(apply, tuple(settings["mean"]), tuple(settings["std"]), settings)
    return Parts(preprocessing, TimmBackbone(model), "head")

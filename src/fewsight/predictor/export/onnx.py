"""Writes an encoder, or a whole predictor, as one ONNX graph that runs without PyTorch."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from fewsight.core.errors import FewsightError
from fewsight.encoders.base import Encoder
from fewsight.encoders.channels import EachChannel
from fewsight.encoders.fusion import FusedEncoder, layer_to_fuse
from fewsight.encoders.network import NetworkEncoder
from fewsight.encoders.onnx import INPUT, save_graph, traced_graph
from fewsight.encoders.preprocessing import Preprocessing
from fewsight.encoders.training_files import RawForm
from fewsight.heads.nearest_patches import WORST_PATCHES
from fewsight.predictor.decision import OutOfDistribution
from fewsight.predictor.export.snippet import Loading
from fewsight.predictor.predictor import Predictor

if TYPE_CHECKING:
    from fewsight.encoders.runtime.symbols import Symbol

_FILE = "model.onnx"
_MASK = "mask"
_IMPORTS = "import onnxruntime"
_SESSION = f'session = onnxruntime.InferenceSession(str(folder / "{_FILE}"))'


def export_onnx(encoder: NetworkEncoder, folder: Path) -> Loading:
    """Write the encoder's graph, and return the code that loads and runs it."""
    encoder.write_onnx(folder / _FILE)
    return Loading(
        "onnxruntime", _IMPORTS, _SESSION, f'    return session.run(["features"], {{"{INPUT}": batch}})[0]'
    )


class PredictorNetwork(nn.Module):
    """A predictor from its networks' inputs to its outputs. It refuses a predictor that has no such form.

    A network in int8 is left to ONNX Runtime's own operators, so its features are an input here.
    """

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        predictor.check_calibrated()
        encoder = predictor.encoder
        is_fused = isinstance(encoder, FusedEncoder)
        self.layers = [layer_to_fuse(part) if is_fused else "pooled" for part in encoder.parts]
        self.preprocessings = [_exportable_preprocessing(part) for part in encoder.parts]
        self.networks = nn.ModuleList(
            nn.Identity() if part.precision == "int8" else part.module(layer)
            for part, layer in zip(encoder.parts, self.layers, strict=True)
        )
        self.head = predictor.head.as_module()
        self.map_shape: tuple[int, ...] | None = None
        self.predictor = predictor
        test = predictor.rule.out_of_distribution
        self.unfamiliar = None if test is None else _Unfamiliar(test)
        with torch.no_grad():
            self.output_names = list(self._blank_outputs())

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.predictor.target.reads_patches:
            return tuple(self._of_patches(inputs[0]).values())
        features = []
        for part, network, each in zip(self.predictor.encoder.parts, self.networks, inputs, strict=True):
            features.append(
                _over_windows(network, each, part.keeps_spots) if _has_windows(part) else network(each)
            )
        return tuple(self._outputs(torch.cat(features, dim=1)).values())

    def _blank_outputs(self) -> dict[str, torch.Tensor]:
        if not self.predictor.target.reads_patches:
            return self._outputs(torch.zeros(1, self.predictor.encoder.width))
        (preprocessing,) = self.preprocessings
        outputs = self._of_patches(torch.zeros(1, 1, len(preprocessing.mean), *preprocessing.size))
        self.map_shape = tuple(outputs[_MASK].shape[2:]) if _MASK in outputs else None
        return outputs

    def _outputs(self, features: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self.predictor.target.graph_outputs(self.head(features), self.predictor.rule.calibration)
        return outputs | self._unfamiliar(features)

    def _of_patches(self, windows: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the outputs for [B, windows, C, h, w]. A mask is still the classes' maps of each window."""
        maps = self.networks[0](windows.flatten(0, 1))
        unfamiliar = self._unfamiliar(maps[-1].mean(dim=(2, 3)).unflatten(0, windows.shape[:2]).mean(dim=1))
        scores = self.head(maps).unflatten(0, windows.shape[:2])
        if self.predictor.legend is not None:
            return {_MASK: scores} | unfamiliar
        worst = scores.flatten(1).topk(WORST_PATCHES, dim=1).values.mean(dim=1, keepdim=True)
        return self.predictor.target.graph_outputs(worst, self.predictor.rule.calibration) | unfamiliar

    def _unfamiliar(self, features: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.unfamiliar is None:
            return {"unfamiliar": torch.zeros_like(features[:, 0], dtype=torch.bool)}
        return {"unfamiliar": self.unfamiliar(features)}


def _has_windows(part: Encoder) -> bool:
    return part.preprocessing is not None and part.preprocessing.fit == "windows"


def _over_windows(network: nn.Module, windows: torch.Tensor, keeps_spots: bool) -> torch.Tensor:
    features = network(windows.flatten(0, 1)).unflatten(0, windows.shape[:2])
    return features.amax(dim=1) if keeps_spots else features.mean(dim=1)


def _exportable_preprocessing(encoder: Encoder) -> Preprocessing:
    try:
        encoder.module()
    except FewsightError:
        raise FewsightError(
            f"This model reads '{encoder.name}', which is not a network that takes a stack of images, so "
            "it has no ONNX graph. Use fewsight.Predictor to run it, or make a model with a network as "
            "its --encoder."
        ) from None
    assert encoder.preprocessing is not None
    processor = encoder.preprocessing.processor
    if processor is not None and (processor.crop is None or len(processor.mean) != 3):
        raise FewsightError(
            f"{encoder.name} prepares images in a way that cannot be written as ONNX. Make the model "
            "again with --fit stretch."
        )
    return encoder.preprocessing


class _Unfamiliar(nn.Module):
    """``OutOfDistribution.flags``, and like it in float64: the distances are differences of large numbers."""

    familiar: torch.Tensor
    """[D, n], so that no transpose is fused with the product: older runtimes cannot do that in float64."""

    def __init__(self, test: OutOfDistribution) -> None:
        super().__init__()
        self.register_buffer("familiar", torch.tensor(test.familiar).T.contiguous())
        distance, cosine_distance = test.limits_with_rounding.tolist()
        self.limits = nn.Buffer(torch.tensor([distance**2, cosine_distance], dtype=torch.float64))
        self.norms = nn.Buffer(self.familiar.double().norm(dim=0))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        queries = features.double()
        products = queries @ self.familiar.double()
        squared_norms = (queries * queries).sum(dim=1, keepdim=True)
        squared_distances = squared_norms + self.norms * self.norms - 2 * products
        cosine_distances = 1 - products / (squared_norms.sqrt() * self.norms).clamp(min=1e-30)
        return (squared_distances.amin(dim=1) > self.limits[0]) | (
            cosine_distances.amin(dim=1) > self.limits[1]
        )


def export_predictor(network: PredictorNetwork, form: RawForm, folder: Path) -> Loading:
    """Write the graph from raw pixels of this ``form`` to the answers, and return the code that loads it."""
    # These need the extra, which the other formats do without.
    from onnx import helper

    from fewsight.encoders.runtime.graphs import RUNTIME_OPSET
    from fewsight.encoders.runtime.symbols import Recording, Symbol
    from fewsight.predictor.export.preprocessing_graph import preprocessed
    from fewsight.predictor.export.window_graph import on_the_image

    predictor = network.predictor
    recording = Recording("preprocessing")
    image = Symbol(recording, "image", np.dtype(form.type))
    shapes: dict[str, tuple[int | None, ...]] = {}
    links = []
    parts = zip(predictor.encoder.parts, network.preprocessings, network.layers, strict=True)
    for number, (part, preprocessing, layer) in enumerate(parts, 1):
        name = f"{INPUT}_{number}"
        given = preprocessed(image, form, preprocessing)
        shape: tuple[int, ...] = (len(preprocessing.mean), *preprocessing.size)
        if part.precision == "int8":
            features = _in_int8(given.reshaped(-1, *shape), part, layer)
            shape = (part.width + (layer == "multilayer") * sum(part.inner_widths),)
            leading = given.apply("Shape", dtype=np.int64, end=1 + _has_windows(part))
            given = features.apply("Reshape", leading.apply("Concat", shape, axis=0))
        shapes[name] = (None, *shape) if _has_windows(part) else shape
        if predictor.target.reads_patches and not _has_windows(part):
            given = given.indexed("Unsqueeze", [1])
            shapes[name] = (1, *shape)
        links.append(helper.make_node("Identity", [given.name], [name]))

    traced_names = [f"maps_of_{name}" if name == _MASK else name for name in network.output_names]
    model = traced_graph(network, shapes, traced_names)
    if predictor.encoder.precision == "int8":
        model.opset_import.append(RUNTIME_OPSET)
    nodes = [*recording.nodes, *links, *model.graph.node]
    if network.map_shape is not None:
        first = len(recording.nodes)
        maps = Symbol(recording, traced_names[0], np.dtype(np.float32))
        scores = on_the_image(maps, network.map_shape, image.cast(np.float32), network.preprocessings[0])
        mask = scores.apply("ArgMax", dtype=np.int64, axis=1, keepdims=0).cast(np.uint8)
        nodes += [*recording.nodes[first:], helper.make_node("Identity", [mask.name], [_MASK])]
        model.graph.output[0].CopyFrom(
            Symbol(recording, _MASK, mask.dtype).declared(["images", "height", "width"])
        )
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    del model.graph.input[1:]
    model.graph.input[0].CopyFrom(image.declared(["images", "height", "width", form.bands]))

    metadata = {"classes": json.dumps(list(predictor.target.names))}
    if predictor.legend is not None:
        metadata["values"] = json.dumps(predictor.legend.values)
    if predictor.caution:
        metadata["caution"] = predictor.caution
    helper.set_model_props(model, metadata)
    save_graph(model, folder / _FILE)
    return Loading("onnxruntime", _IMPORTS, _SESSION)


def _in_int8(images: "Symbol", part: Encoder, layer: str) -> "Symbol":
    """Return a layer of a network that is left to ONNX Runtime's own operators."""
    from fewsight.encoders.runtime.graphs import int8_features

    if isinstance(part, NetworkEncoder):
        return int8_features(images, part.backbone, layer == "multilayer")
    assert isinstance(part, EachChannel)
    size = part.preprocessing.size
    factors, offsets = (each[..., None, None] for each in part.plane_statistics())
    pictures = (images.reshaped(-1, part.channels, 1, *size) * factors + offsets).reshaped(-1, 3, *size)
    order = part.column_order(layer)
    return _in_int8(pictures, part.network, layer).reshaped(-1, len(order)).indexed("Gather", order, axis=1)

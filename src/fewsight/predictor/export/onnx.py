"""Writes an encoder, or a whole predictor, as one ONNX graph that runs without PyTorch."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fewsight.core.errors import FewsightError
from fewsight.encoders.network import NetworkEncoder
from fewsight.encoders.onnx import INPUT, save_graph, traced_graph
from fewsight.encoders.training_files import RawForm
from fewsight.predictor.decision import OutOfDistribution
from fewsight.predictor.export.snippet import Loading
from fewsight.predictor.predictor import Predictor

_FILE = "model.onnx"
_IMPORTS = "import onnxruntime"
_SESSION = f'session = onnxruntime.InferenceSession(str(folder / "{_FILE}"))'


def export_onnx(encoder: NetworkEncoder, folder: Path) -> Loading:
    """Write the encoder's graph, and return the code that loads and runs it."""
    encoder.write_onnx(folder / _FILE)
    return Loading(
        "onnxruntime", _IMPORTS, _SESSION, f'    return session.run(["features"], {{"{INPUT}": batch}})[0]'
    )


class PredictorNetwork(nn.Module):
    """A predictor from its encoder's input to its outputs. It refuses a predictor that has no such form."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        encoder = predictor.encoder
        try:
            self.encoder = encoder.module()
        except FewsightError:
            raise FewsightError(
                f"This model reads '{encoder.name}', which is not a network that takes a stack of images, so "
                "it has no ONNX graph. Use fewsight.Predictor to run it, or make a model with a network as "
                "its --encoder."
            ) from None
        assert encoder.preprocessing is not None
        self.preprocessing = encoder.preprocessing
        processor = self.preprocessing.processor
        if processor is not None and (processor.crop is None or len(processor.mean) != 3):
            raise FewsightError(
                f"{encoder.name} prepares images in a way that cannot be written as ONNX. Make the model "
                "again with --fit stretch."
            )
        self.is_int8 = encoder.precision == "int8"
        if self.is_int8:
            # PyTorch then writes only what follows the features.
            self.encoder = nn.Identity()
        self.head = predictor.head.as_module()
        self.predictor = predictor
        test = predictor.rule.out_of_distribution
        self.unfamiliar = None if test is None else _Unfamiliar(test)
        with torch.no_grad():
            self.output_names = list(self._outputs(torch.zeros(1, encoder.width)))

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._outputs(self.encoder(pixel_values)).values())

    def _outputs(self, features: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self.predictor.target.graph_outputs(self.head(features), self.predictor.rule.calibration)
        if self.unfamiliar is None:
            return outputs | {"unfamiliar": torch.zeros_like(features[:, 0], dtype=torch.bool)}
        return outputs | {"unfamiliar": self.unfamiliar(features)}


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

    from fewsight.encoders.runtime.graphs import RUNTIME_OPSET, int8_features
    from fewsight.encoders.runtime.symbols import Recording, Symbol
    from fewsight.predictor.export.preprocessing_graph import preprocessed

    preprocessing = network.preprocessing
    predictor = network.predictor
    recording = Recording("preprocessing")
    image = Symbol(recording, "image", np.dtype(form.type))
    traced_input = preprocessed(image, form, preprocessing)
    if network.is_int8:
        assert isinstance(predictor.encoder, NetworkEncoder)
        model = traced_graph(network, (predictor.encoder.width,), network.output_names)
        model.opset_import.append(RUNTIME_OPSET)
        traced_input = int8_features(traced_input, predictor.encoder.backbone)
    else:
        model = traced_graph(network, (len(preprocessing.mean), *preprocessing.size), network.output_names)
    nodes = [*recording.nodes, helper.make_node("Identity", [traced_input.name], [INPUT]), *model.graph.node]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    model.graph.input[0].CopyFrom(image.declared(["images", "height", "width", form.bands]))

    metadata = {"classes": json.dumps(list(predictor.target.names))}
    if predictor.caution:
        metadata["caution"] = predictor.caution
    helper.set_model_props(model, metadata)
    save_graph(model, folder / _FILE)
    return Loading("onnxruntime", _IMPORTS, _SESSION)

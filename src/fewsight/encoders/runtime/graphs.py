"""The features of the usual backbones, written straight into an ONNX graph.

PyTorch's exporter takes tens of seconds, which a budget cannot spare, and gives no int8.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import torch
from onnx import ModelProto, helper
from torch import nn

from fewsight.core.seeds import numpy_generator
from fewsight.encoders.runtime.quantisation import (
    RUNTIME_DOMAIN,
    exact_linear,
    int8_linear,
    outliers,
    smoothing_factors,
)
from fewsight.encoders.runtime.symbols import Recording, Symbol
from fewsight.nn.backbone import Backbone
from fewsight.nn.conv import ConvNet
from fewsight.nn.patch_net import PatchNet, WhitenedConv, cell_window
from fewsight.nn.vit import VisionTransformer

RUNTIME_OPSET = helper.make_opsetid(RUNTIME_DOMAIN, 1)
_OPSET = 18
_IR_VERSION = 9
_LAYERS_THAT_DO_NOTHING = (nn.Identity, nn.Dropout)

LinearMap: TypeAlias = Callable[[Symbol, np.ndarray, np.ndarray], Symbol]
Ranges: TypeAlias = dict[nn.Module, np.ndarray]


class NoGraphError(Exception):
    """The backbone has a layer that is not written here."""


def network_graph(backbone: Backbone, whitening: nn.Linear | None, in_int8: bool) -> ModelProto:
    """Return the model from one ``image`` [1, C, S, S] to its ``features`` [1, D].

    Unless they are whitened, the means of the earlier layers follow, which cost next to nothing.
    """
    recording = Recording("encoder")
    image = Symbol(recording, "image", np.dtype(np.float32))
    features = features_of(image, backbone, in_int8, with_inner=whitening is None)
    if whitening is not None:
        features = exact_linear(features, *_weight_and_bias(whitening))
    return _model(image, features, backbone, batch=1, width="width")


def batched_int8_graph(backbone: Backbone, input_name: str) -> ModelProto:
    """Return the model from any number of standardised images to their ``features``, for an export."""
    images = Symbol(Recording("encoder"), input_name, np.dtype(np.float32))
    return _model(images, int8_features(images, backbone), backbone, batch="images", width=backbone.width)


def int8_features(images: Symbol, backbone: Backbone, with_inner: bool = False) -> Symbol:
    """Return [B, D] for standardised images [B, C, S, S], each of which is quantised by its own range."""
    compute = partial(features_of, backbone=backbone, in_int8=True, with_inner=with_inner)
    return images.recording.for_each(images, compute)


def _model(
    images: Symbol, features: Symbol, backbone: Backbone, batch: int | str, width: int | str
) -> ModelProto:
    size = backbone.config.size
    inputs = [images.declared([batch, backbone.bands, size, size])]
    outputs = [replace(features, name="features").declared([batch, width])]
    opsets = [helper.make_opsetid("", _OPSET), RUNTIME_OPSET]
    graph = helper.make_graph([], "encoder", inputs, outputs)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    # Added last, as each of the helpers copies what it is given.
    model.graph.node.extend(images.recording.nodes)
    model.graph.node.append(helper.make_node("Identity", [features.name], ["features"]))
    return model


def features_of(image: Symbol, backbone: Backbone, in_int8: bool, with_inner: bool) -> Symbol:
    """Return [1, D] for one standardised image [1, C, S, S]: ``multilayer``, or else ``pooled``.

    Only a ViT has an int8 form.
    """
    if isinstance(backbone, VisionTransformer) and not backbone.config.causal_block:
        pooled, *inner = _vit(image, backbone, in_int8, backbone.inner_depths if with_inner else [])
    elif isinstance(backbone, PatchNet):
        return _patch_net(image, backbone)
    else:
        maps = _stages(image, backbone)[::-1][: 1 + with_inner * len(backbone.inner_widths)]
        pooled, *inner = (stage.apply("GlobalAveragePool").apply("Flatten") for stage in maps)
    return pooled.apply("Concat", *inner, axis=1) if inner else pooled


def _patch_net(image: Symbol, backbone: PatchNet) -> Symbol:
    read = _readout(image, backbone)
    if backbone.is_mirrored:
        mirrored = image.indexed("Gather", np.arange(backbone.config.size)[::-1], axis=3)
        read = read.apply("Mean", _readout(mirrored, backbone))
    return read if backbone.projection is None else exact_linear(read, *_weight_and_bias(backbone.projection))


def _readout(image: Symbol, backbone: PatchNet) -> Symbol:
    _, *maps = accumulate(backbone.net, _layer, initial=image)
    means = []
    for stage, cells, side in zip(maps, backbone.grids, backbone.sides(backbone.config.size), strict=True):
        if cells:
            size, stride = cell_window(side, cells)
            means.append(
                stage.apply("AveragePool", kernel_shape=[size] * 2, strides=[stride] * 2).apply("Flatten")
            )
    return means[0].apply("Concat", *means[1:], axis=1)


def _stages(image: Symbol, backbone: Backbone) -> list[Symbol]:
    """Return the map of a convolutional net's stem, and of each of its stages."""
    net: Any = getattr(backbone, "net", None)
    if isinstance(backbone, ConvNet):
        stem = _in_turn(image, [net.conv_stem, net.bn1, nn.ReLU()])
        return list(accumulate(net.blocks, _layer, initial=stem))
    if type(net).__module__ != "timm.models.resnet":
        raise NoGraphError
    maps = [_in_turn(image, [net.conv1, net.bn1, net.act1, net.maxpool])]
    for stage in (net.layer1, net.layer2, net.layer3, net.layer4):
        maps.append(reduce(_residual_block, stage, maps[-1]))
    return maps


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def _weight_and_bias(layer: Any) -> tuple[np.ndarray, np.ndarray]:
    return _array(layer.weight), _array(layer.bias)


def _vit(image: Symbol, vit: Any, in_int8: bool, inner_depths: list[int]) -> list[Symbol]:
    """Return the pooled feature, and the mean of the patches after each of ``inner_depths`` blocks."""
    config = vit.config
    grid = config.grid
    patches = image.reshaped(vit.bands, grid, config.patch, grid, config.patch)
    patches = patches.apply("Transpose", perm=[1, 3, 0, 2, 4]).reshaped(1, grid**2, -1)
    weight, bias = _weight_and_bias(vit.patch_embed.proj)
    positions = _array(vit.pos_embed)
    x = exact_linear(patches, weight.reshape(len(weight), -1), bias + positions[:, vit.prefix_length :])
    if vit.prefix_length:
        tokens = [_array(token) for token in (vit.cls_token, vit.reg_token) if token is not None]
        prefix = np.concatenate(tokens, axis=1) + positions[:, : vit.prefix_length]
        x = x.like(prefix).apply("Concat", x, axis=1)
    ranges = _input_ranges(vit) if in_int8 else {}
    linear = int8_linear if in_int8 else exact_linear

    def normed(tokens: Symbol) -> Symbol:
        return tokens.apply("LayerNormalization", *_weight_and_bias(vit.norm), epsilon=vit.norm.eps)

    def mean_patch(tokens: Symbol) -> Symbol:
        patches = normed(tokens).indexed("Gather", vit.prefix_length + np.arange(grid**2), axis=1)
        return patches.indexed("ReduceMean", [1], keepdims=0)

    inner = []
    for depth, block in enumerate(vit.blocks, 1):
        x = _transformer_block(x, block, linear, ranges, config.pool == "cls" and block is vit.blocks[-1])
        if depth in inner_depths:
            inner.append(mean_patch(x))
    return [normed(x).reshaped(1, -1) if config.pool == "cls" else mean_patch(x), *inner]


def _transformer_block(x: Symbol, block: Any, linear: LinearMap, ranges: Ranges, first_only: bool) -> Symbol:
    """Do as ``Block.forward``."""
    attend = partial(Symbol.apply, num_heads=block.attn.heads, domain=RUNTIME_DOMAIN)
    normed, weight, bias = _normed_for(block.attn.qkv, x, block.norm1, ranges)
    if first_only:
        width = weight.shape[1]
        key, value = x.recording.split(linear(normed, weight[width:], bias[width:]), 2)
        # One token costs nothing, so it stays exact from here on.
        linear = exact_linear
        x, normed = (tokens.indexed("Gather", [0], axis=1) for tokens in (x, normed))
        query = linear(normed, weight[:width], bias[:width])
    else:
        query, key, value = x.recording.split(linear(normed, weight, bias), 3)
    x = x + linear(attend(query, "MultiHeadAttention", key, value), *_scaled(block.attn.proj, block.ls1))
    return x + _mlp(x, block, linear, ranges)


def _mlp(x: Symbol, block: Any, linear: LinearMap, ranges: Ranges) -> Symbol:
    """Return the block's second branch. Hidden units that would spoil the others' scale stay exact."""
    normed, weight_in, bias_in = _normed_for(block.mlp.fc1, x, block.norm2, ranges)
    weight_out, bias_out = _scaled(block.mlp.fc2, block.ls2)

    def gelu(hidden: Symbol) -> Symbol:
        return hidden.apply("Gelu", domain=RUNTIME_DOMAIN)

    is_outlier = np.zeros(len(bias_in), bool)
    if linear is int8_linear:
        is_outlier = outliers(ranges[block.mlp.fc2], weight_out)
    is_usual = ~is_outlier
    hidden = gelu(linear(normed, weight_in * is_usual[:, None], bias_in * is_usual))
    mixed = linear(hidden, weight_out * is_usual, bias_out)
    if not is_outlier.any():
        return mixed
    hidden = gelu(exact_linear(normed, weight_in[is_outlier], bias_in[is_outlier]))
    return mixed + hidden @ weight_out[:, is_outlier].T


def _normed_for(
    layer: nn.Linear, x: Symbol, norm: nn.LayerNorm, ranges: Ranges
) -> tuple[Symbol, np.ndarray, np.ndarray]:
    """Return the layer's normed input, weight and bias. Where its range is known, the input is smoothed."""
    weight, bias = _weight_and_bias(layer)
    gain, shift = _weight_and_bias(norm)
    if layer in ranges:
        factors = smoothing_factors(ranges[layer], weight)
        weight = weight * factors
        gain = gain / factors
        shift = shift / factors
    return x.apply("LayerNormalization", gain, shift, epsilon=norm.eps), weight, bias


@torch.no_grad()
def _input_ranges(vit: Any) -> Ranges:
    """Return the largest value in each input channel of the blocks' linear layers.

    The same few channels are large for any image. So a made-up one serves, and the graph depends on no data.
    """
    x = vit.input_tokens(torch.tensor(_clouds(vit.bands, vit.config.size))[None])
    ranges = {}
    for block in vit.blocks:
        to_attend = block.norm1(x)
        x = x + block.ls1(block.attn(to_attend, None, False))
        to_mix = block.norm2(x)
        hidden = nn.functional.gelu(block.mlp.fc1(to_mix))
        x = x + block.ls2(block.mlp.fc2(hidden))
        for layer, inputs in ((block.attn.qkv, to_attend), (block.mlp.fc1, to_mix), (block.mlp.fc2, hidden)):
            ranges[layer] = _array(inputs.abs().amax(dim=(0, 1)))
    return ranges


def _clouds(bands: int, side: int) -> np.ndarray:
    """Return [bands, side, side] standardised noise with the spectrum of a photograph."""
    generator = numpy_generator(0, "calibration")
    frequencies = np.hypot(*np.meshgrid(*[np.fft.fftfreq(side)] * 2)) + 2 / side
    noise = generator.normal(size=(1, side, side)) + 0.3 * generator.normal(size=(bands, side, side))
    clouds = np.fft.ifft2(np.fft.fft2(noise) / frequencies**1.3).real
    return (0.7 * (clouds - clouds.mean()) / clouds.std()).astype(np.float32)


def _scaled(layer: nn.Linear, layer_scale: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the layer's weight and bias with any LayerScale after it folded in."""
    weight, bias = _weight_and_bias(layer)
    if isinstance(layer_scale, nn.Identity):
        return weight, bias
    gamma = _array(layer_scale.gamma)
    return weight * gamma[:, None], bias * gamma


def _residual_block(x: Symbol, block: Any) -> Symbol:
    """Do as the blocks of timm's ResNet, whose layers are listed in the order in which they run."""
    *branch, activation = (
        layer for name, layer in block.named_children() if name not in ("downsample", "drop_path")
    )
    shortcut = x if block.downsample is None else _layer(x, block.downsample)
    return _layer(_in_turn(x, branch) + shortcut, activation)


def _in_turn(x: Symbol, layers: Iterable[nn.Module]) -> Symbol:
    for layer in layers:
        x = _layer(x, layer)
    return x


def _layer(x: Symbol, layer: Any) -> Symbol:
    # Subclasses compute something else, so the type must be the very one.
    kind = type(layer)
    if kind in _LAYERS_THAT_DO_NOTHING:
        return x
    if kind is nn.Sequential:
        return _in_turn(x, layer)
    if kind is nn.ReLU:
        return x.apply("Relu")
    if kind is nn.BatchNorm2d:
        statistics = map(_array, (layer.running_mean, layer.running_var))
        return x.apply("BatchNormalization", *_weight_and_bias(layer), *statistics, epsilon=layer.eps)
    if kind is nn.MaxPool2d:
        window = {"kernel_shape": [layer.kernel_size] * 2, "strides": [layer.stride] * 2}
        return x.apply("MaxPool", pads=[layer.padding] * 4, ceil_mode=int(layer.ceil_mode), **window)
    if kind in (nn.Conv2d, WhitenedConv) and layer.bias is None:
        filters = layer.filters() if kind is WhitenedConv else layer.weight
        window = {"strides": layer.stride, "dilations": layer.dilation, "pads": layer.padding * 2}
        return x.apply("Conv", _array(filters), group=layer.groups, **window)
    raise NoGraphError

"""Writes a :class:`PatchNet`, which no library has, as weights and a few lines of PyTorch."""

from pathlib import Path

import torch
from safetensors.torch import save
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fewsight.core.outputs import write_bytes, write_json
from fewsight.encoders.network import NetworkEncoder
from fewsight.nn.patch_net import PatchNet, WhitenedConv
from fewsight.predictor.export.snippet import Loading
from fewsight.predictor.export.timm import torch_ending

_IMPORTS = "import torch\nfrom safetensors.torch import load_file\nfrom torch.nn import functional"
_LOADING = '''\
config = json.loads((folder / "config.json").read_text("utf-8"))
weights = load_file(folder / "model.safetensors")


def readout(x):
    """Return each stage's means over a grid. Batch norm is folded into the filters."""
    means = []
    for stage, (layers, cells) in enumerate(zip(config["layers"], config["grids"])):
        x = functional.max_pool2d(x, 2, ceil_mode=True) if stage else x
        for layer in range(layers):
            filters, bias = weights[f"{stage}.{layer}.weight"], weights[f"{stage}.{layer}.bias"]
            x = functional.conv2d(x, filters, bias, 1 if stage or layer else config["stride"], 1).relu()
        if cells:
            stride = x.shape[-1] // cells
            means.append(functional.avg_pool2d(x, x.shape[-1] - (cells - 1) * stride, stride).flatten(1))
    return torch.cat(means, dim=1)


def model(x):
    """Turn standardised images [B, C, S, S] into features."""
    x = (readout(x) + readout(x.flip(3))) / 2 if config["mirrored"] else readout(x)
    if "projection.weight" in weights:
        return functional.linear(x, weights["projection.weight"], weights["projection.bias"])
    return x

'''


@torch.no_grad()
def export_torch(encoder: NetworkEncoder, folder: Path) -> Loading:
    """Write the files, and return the code that loads and runs them."""
    backbone = encoder.backbone
    assert isinstance(backbone, PatchNet)
    weights = {} if backbone.projection is None else backbone.projection.state_dict(prefix="projection.")
    for number, stage in enumerate(backbone.net):
        convs = [layer for layer in stage.children() if isinstance(layer, nn.Conv2d)]
        norms = [layer for layer in stage.children() if isinstance(layer, nn.BatchNorm2d)]
        for layer, (conv, norm) in enumerate(zip(convs, norms, strict=True)):
            filters = conv.filters() if isinstance(conv, WhitenedConv) else conv.weight
            mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
            fused = fuse_conv_bn_weights(filters, None, mean, variance, norm.eps, norm.weight, norm.bias)
            weights[f"{number}.{layer}.weight"], weights[f"{number}.{layer}.bias"] = fused
    tensors = {key: value.detach().contiguous() for key, value in weights.items()}
    write_bytes(folder / "model.safetensors", save(tensors))
    layers = [count for _, count in backbone.config.stages]
    config = {"stride": backbone.config.stride, "layers": layers, "grids": backbone.grids}
    write_json(folder / "config.json", config | {"mirrored": backbone.is_mirrored})
    whitening, running = torch_ending(encoder, folder, "model(torch.from_numpy(batch))")
    return Loading("torch", _IMPORTS, _LOADING + whitening, running)

"""Writes an encoder as files that timm loads."""

from pathlib import Path
from typing import Any

from safetensors.torch import save

from fewsight.core.outputs import write_bytes, write_json
from fewsight.encoders.network import NetworkEncoder
from fewsight.nn.patches import block_ids, causal_mask
from fewsight.nn.transformer import NORM_EPS
from fewsight.predictor.export.snippet import Loading, folded_statistics

_IMPORTS = "import timm\nimport torch\nfrom safetensors.torch import load_file"
_LOADING = """\
config = json.loads((folder / "config.json").read_text("utf-8"))
model = timm.create_model(config["architecture"], **config["model_args"]).eval()
model.load_state_dict(load_file(folder / "model.safetensors"))"""
_OTHER_EPS = """
for module in model.modules():
    if isinstance(module, torch.nn.LayerNorm):
        module.eps = config["norm_eps"]"""
_MASK = ', attn_mask=torch.tensor(config["attention_mask"], dtype=torch.float32).log()'
_WHITENING = '\nwhitening = load_file(folder / "whitening.safetensors")'


def export_timm(encoder: NetworkEncoder, folder: Path) -> Loading:
    """Write the files, and return the code that loads and runs them."""
    config = encoder.backbone.config
    architecture, arguments, weights = encoder.backbone.timm_model()
    # This is what ``timm.create_model("local-dir:...")`` reads. The arguments override the architecture's.
    described: dict[str, Any] = {
        "architecture": architecture,
        "num_classes": 0,
        "model_args": arguments,
        "pretrained_cfg": pretrained_cfg(encoder) | {"num_classes": 0},
    }
    loading = _LOADING
    mask = ""
    if config.kind == "vit" and config.norm_eps != NORM_EPS:
        described["norm_eps"] = config.norm_eps
        loading += _OTHER_EPS
    if config.kind == "vit" and config.causal_block:
        order = block_ids(config.grid, config.grid, config.causal_block)
        described["attention_mask"] = causal_mask(order).int().tolist()
        mask = _MASK
        # Without its mask the model would load, and give other features.
        described["architecture_without_mask"] = described.pop("architecture")
        loading = loading.replace('"architecture"', '"architecture_without_mask"')
    write_bytes(
        folder / "model.safetensors", save({key: value.contiguous() for key, value in weights.items()})
    )
    write_json(folder / "config.json", described)
    whitening, running = torch_ending(encoder, folder, f"model(torch.from_numpy(batch){mask})")
    return Loading("timm", _IMPORTS, loading + whitening, running)


def torch_ending(encoder: NetworkEncoder, folder: Path, features: str) -> tuple[str, str]:
    """Write any whitening's file, and return the code that loads it and the code that gives the features."""
    running = f"    with torch.no_grad():\n        features = {features}\n"
    if encoder.whitening is None:
        return "", f"{running}    return features"
    tensors = {key: value.contiguous() for key, value in encoder.whitening.state_dict().items()}
    write_bytes(folder / "whitening.safetensors", save(tensors))
    return _WHITENING, f'{running}    return features @ whitening["weight"].T + whitening["bias"]'


def pretrained_cfg(encoder: NetworkEncoder) -> dict[str, Any]:
    """Return our preprocessing as timm describes it."""
    preprocessing = encoder.preprocessing
    crop = preprocessing.crop
    size = preprocessing.size[0]
    resized = size if crop is None else crop.resized
    keeps_shape = preprocessing.fit == "crop" and isinstance(resized, int)
    mean, std = folded_statistics(encoder)
    return {
        "input_size": [encoder.backbone.bands, size, size],
        "mean": mean,
        "std": std,
        "interpolation": "bicubic" if crop is None else crop.interpolation,
        "crop_pct": size / (resized if isinstance(resized, int) else resized[0]),
        "crop_mode": "center" if keeps_shape else "border" if preprocessing.fit == "pad" else "squash",
    }

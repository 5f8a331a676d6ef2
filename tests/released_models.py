"""Tiny models with random weights, saved as their libraries release them."""

import timm
import torch
import transformers as tf

_VIT = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
_MLP = {"intermediate_size": 128}
_DECODER = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 2}
MEAN, STD = [0.2, 0.5, 0.7], [0.1, 0.3, 0.2]
FAMILIES = {
    "dinov2": lambda: tf.Dinov2Model(tf.Dinov2Config(**_VIT)),
    "registers": lambda: tf.Dinov2WithRegistersModel(
        tf.Dinov2WithRegistersConfig(**_VIT, num_register_tokens=2)
    ),
    "vit": lambda: tf.ViTForImageClassification(tf.ViTConfig(**_VIT, **_MLP)),
    "mae": lambda: tf.ViTMAEForPreTraining(tf.ViTMAEConfig(**_VIT, **_MLP, **_DECODER)),
    "siglip": lambda: tf.SiglipVisionModel(tf.SiglipVisionConfig(**_VIT, **_MLP)),
}


def save_released(folder, family, dtype=torch.float32, crops=False):
    """Save a model whose processor stretches bicubically, as ours does, or else ``crops`` the centre."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = timm.create_model("test_resnet") if family == "timm" else FAMILIES[family]()
        for parameter in model.parameters():
            parameter.data += 0.03 * torch.randn_like(parameter)
    if family == "timm":
        described = {
            "input_size": (3, 32, 32),
            "crop_pct": 0.8 if crops else 1.0,
            "crop_mode": "center" if crops else "squash",
            "mean": MEAN,
            "std": STD,
        }
        model.pretrained_cfg |= described
        timm.models.save_for_hf(model, folder, safe_serialization=True)
    else:
        model.to(dtype).save_pretrained(folder)
        size = {"height": 32, "width": 32}
        options = {"resample": 3, "image_mean": MEAN, "image_std": STD}
        if crops:
            processor = tf.BitImageProcessor(size={"shortest_edge": 40}, crop_size=size, **options)
        else:
            processor = tf.ViTImageProcessor(size=size, **options)
        processor.save_pretrained(folder)
    return str(folder)

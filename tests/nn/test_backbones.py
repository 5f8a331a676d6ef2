import pytest
import timm
import torch
from torch.nn import functional

from fewsight.core.errors import FewsightError
from fewsight.nn.backbone import BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.nn.conv import ConvNet
from fewsight.nn.ema import ema_update, make_teacher
from fewsight.nn.patches import block_ids, patchify, position_resampler, unpatchify
from fewsight.nn.transformer import Block
from fewsight.nn.weights import load_strictly
from tests.tiny import assert_same_value_and_gradients

SMALL = {"size": 16, "patch": 4, "width": 24, "depth": 3, "heads": 2}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def shaken(**settings):
    """Off its starting values, where zero biases and unit norms would hide mistakes."""
    backbone = build_backbone(BackboneConfig(**settings), 3, 0).eval()
    for parameter in backbone.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return backbone


def test_vit_tiny_equals_timms_on_the_same_weights():
    ours, images = shaken(), torch.randn(2, 3, 64, 64)
    theirs = timm.create_model("vit_tiny_patch16_224", img_size=64, patch_size=8, num_classes=0).eval()
    theirs.load_state_dict(ours.state_dict())
    assert sum(parameter.numel() for parameter in ours.parameters()) == 5_388_480
    torch.testing.assert_close(ours.pooled(images), theirs(images), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(
        ours(images).tokens, theirs.forward_features(images)[:, 1:], atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize(
    "variant",
    [
        {"registers": 2, "layer_scale": 0.5},
        {"cls_token": False, "pool": "mean"},
        {"positions": "sincos", "pool": "mean"},
    ],
)
def test_variants_equal_timms(variant):
    ours, images = shaken(**SMALL, **variant), torch.randn(2, 3, 16, 16)
    _, arguments, weights = ours.timm_model()
    theirs = timm.models.VisionTransformer(**arguments).eval()
    theirs.load_state_dict(weights)
    torch.testing.assert_close(ours.pooled(images), theirs(images))
    layers = theirs.forward_intermediates(images, output_fmt="NLC", intermediates_only=True)
    torch.testing.assert_close(ours.probe_tokens(images), torch.stack(layers).mean(dim=0))


def test_last_blocks_equal_timms():
    ours, images = shaken(**SMALL), torch.randn(2, 3, 16, 16)
    theirs = timm.models.VisionTransformer(**ours.timm_model()[1]).eval()
    theirs.load_state_dict(ours.state_dict())
    layers = theirs.get_intermediate_layers(images, 2, return_prefix_tokens=True, norm=True)
    torch.testing.assert_close(
        ours.last_pooled(images, 2), torch.cat([cls[:, 0] for _, cls in layers], dim=1)
    )


def test_computing_cls_alone_changes_no_gradient():
    vit, images, direction = shaken(**SMALL), torch.randn(3, 3, 16, 16), torch.randn(24)
    short, full = (vit.pooled(images) @ direction).sum(), (vit(images).pooled @ direction).sum()
    assert_same_value_and_gradients(short, full, vit.parameters(), 1e-4)


def test_other_sizes_use_dinos_position_interpolation():
    positions = torch.randn(16, 5)
    expected = functional.interpolate(
        positions.T.view(1, 5, 4, 4), scale_factor=(2.1 / 4, 7.1 / 4), mode="bicubic"
    )
    resampled = position_resampler(4, 2, 7, torch.device("cpu")) @ positions
    torch.testing.assert_close(resampled, expected[0].flatten(1).T)
    assert shaken(**SMALL)(torch.randn(1, 3, 8, 28)).tokens.shape == (1, 14, 24)


@pytest.mark.parametrize("rate", [0.4, 0.999])
def test_skipping_dropped_samples_equals_zeroing_them(rate):
    block, x = Block(8, 2, drop_path=rate), torch.randn(16, 5, 8)
    torch.manual_seed(1)
    ours = block(x)
    torch.manual_seed(1)
    first, second = ((torch.rand(16) >= rate).view(16, 1, 1) / (1 - rate) for _ in range(2))
    expected = x + first * block.attn(block.norm1(x), None, False)
    torch.testing.assert_close(ours, expected + second * block.mlp(block.norm2(expected)))


def test_conv_net_gives_a_token_map_whose_mean_is_the_feature():
    net = shaken(kind="conv", size=32)
    pooled, tokens = net(torch.randn(2, 3, 32, 32))
    assert tokens.shape == (2, net.token_count(net.config.size), net.width)
    torch.testing.assert_close(tokens.mean(dim=1), pooled)


def test_patches_and_blocks_are_in_raster_order():
    images = torch.randn(2, 3, 8, 8)
    assert torch.equal(patchify(images, 4)[:, 1], images[:, :, :4, 4:].flatten(1))
    assert torch.equal(unpatchify(patchify(images, 2), 2), images)
    assert block_ids(4, 4, 2).tolist() == [r // 2 * 2 + c // 2 for r in range(4) for c in range(4)]


def test_teacher_of_a_bfloat16_student_is_float32_and_moves():
    student = torch.nn.Linear(4, 4).bfloat16()
    teacher = make_teacher(student)
    before = teacher.weight.clone()
    student.weight.data += 0.5
    ema_update(teacher, student, 0.999)
    assert teacher.weight.dtype == torch.float32
    torch.testing.assert_close(teacher.weight - before, torch.full((4, 4), 5e-4), atol=1e-5, rtol=0)


def test_renamed_keys_are_counted(tmp_path):
    net = shaken(**SMALL)
    renamed = {name.replace("norm.", "final."): tensor for name, tensor in net.state_dict().items()}
    with pytest.raises(FewsightError, match=f"{len(renamed) - 2} matched, 2 missing and 2 unexpected"):
        load_strictly(net, renamed, tmp_path)


def test_odd_widths_are_rounded_as_timm_rounds_them():
    ours = ConvNet(BackboneConfig(kind="conv", stages=((20, 2), (50, 1), (9, 1))), 3)
    architecture, arguments, weights = ours.timm_model()
    theirs = timm.create_model(architecture, **arguments)
    theirs.load_state_dict(weights)
    assert ours.width == theirs.num_features == 16


def test_a_seed_keeps_its_untrained_weights():
    """Stored folders name the control ``random`` by its seed."""
    net = ConvNet(BackboneConfig(kind="conv", stages=((32, 1), (64, 1), (128, 2))), 3).net
    assert net.conv_stem.weight.flatten()[:3].tolist() == pytest.approx([0.0817, -0.0424, 0.0597], abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "grid"),
    [
        (SMALL, (8, 18)),
        ({"kind": "conv", "size": 16, "stages": [[8, 1], [8, 1], [8, 1], [8, 1]]}, (2, 5)),
        ({"kind": "timm", "size": 32, "name": "resnet10t"}, (1, 3)),
    ],
)
def test_the_token_grid_of_a_wide_input_holds_its_tokens(settings, grid):
    backbone = build_backbone(BackboneConfig(**settings), 3, 0).eval()
    assert backbone.token_grid(32, 72) == grid
    assert backbone(torch.zeros(1, 3, 32, 72)).tokens.shape[1] == grid[0] * grid[1]

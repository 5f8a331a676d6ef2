import torch

from fewsight.nn.backbone import BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.nn.running_statistics import fit_statistics, norms_of
from tests.tiny import snapshot

CONFIG = BackboneConfig(kind="conv", size=8, stages=((8, 1), (8, 1)))


def test_the_statistics_are_the_means_of_those_of_the_batches():
    backbone = build_backbone(CONFIG, 3, seed=0)
    batches = 2 + torch.randn(3, 5, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    fit_statistics(backbone, norms_of(backbone), batches)
    maps = torch.stack([backbone.net.conv_stem(batch) for batch in batches])
    torch.testing.assert_close(backbone.net.bn1.running_mean, maps.mean(dim=(0, 1, 3, 4)))
    torch.testing.assert_close(backbone.net.bn1.running_var, maps.var(dim=(1, 3, 4)).mean(dim=0))
    assert backbone.net.bn1.momentum == 0.1 and not backbone.net.bn1.training


def test_blocks_that_do_not_learn_keep_their_statistics():
    backbone = build_backbone(CONFIG, 3, seed=0)
    before = snapshot(backbone)
    fit_statistics(backbone, norms_of(backbone, blocks=1), [torch.ones(2, 3, 8, 8)])
    changed = {name for name, tensor in snapshot(backbone).items() if not torch.equal(tensor, before[name])}
    assert changed == {"net.blocks.0.0.bn1.running_mean", "net.blocks.0.0.bn1.running_var"}

"""The peer: the ``dino-tiny-imagenet`` step as one would write it with lightly and timm."""

import copy
import os
from collections.abc import Callable
from pathlib import Path

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"

import timm
import torch
from lightly.data import LightlyDataset
from lightly.loss import DINOLoss
from lightly.models.modules import DINOProjectionHead
from lightly.models.utils import deactivate_requires_grad, update_momentum
from lightly.transforms.dino_transform import DINOTransform
from torch import nn
from torch.nn import functional


def _network(drop_path: float) -> nn.Sequential:
    sizes = {"img_size": 64, "patch_size": 8, "num_classes": 0, "drop_path_rate": drop_path}
    head = DINOProjectionHead(192, 2048, 256, 4096, freeze_last_layer=1)
    return nn.Sequential(timm.create_model("vit_tiny_patch16_224", **sizes), head)


def build(batch_size: int) -> Callable[[Path], None]:
    """A function that trains for one epoch on a folder of files."""
    student, teacher = _network(0.1), _network(0.0)
    teacher.load_state_dict(copy.deepcopy(student.state_dict()))
    deactivate_requires_grad(teacher)
    criterion = DINOLoss(output_dim=4096)
    optimiser = torch.optim.AdamW(
        student.parameters(), lr=5e-4 * batch_size / 256, weight_decay=0.04, fused=True
    )
    transform = DINOTransform(global_crop_size=64, local_crop_size=32, n_local_views=6)

    def epoch(folder: Path) -> None:
        images = LightlyDataset(str(folder), transform=transform)
        loader = torch.utils.data.DataLoader(images, batch_size, shuffle=True, drop_last=True, num_workers=2)
        for views, _, _ in loader:
            full = torch.cat(views[:2])
            local = functional.interpolate(torch.cat(views[2:]), size=64, mode="bicubic")
            with torch.no_grad():
                targets = teacher(full).chunk(2)
            loss = criterion(targets, student(torch.cat([full, local])).chunk(8), teacher_temp=0.04)
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(student.parameters(), 3.0)
            student[1].cancel_last_layer_gradients(current_epoch=0)
            optimiser.step()
            update_momentum(student, teacher, m=0.996)

    return epoch

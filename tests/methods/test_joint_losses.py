import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

from fewsight.methods.barlow import barlow_loss
from fewsight.methods.byol import byol_loss
from fewsight.methods.dino import DinoConfig, TeacherTargets, dino_loss, sinkhorn
from fewsight.methods.ibot import koleo_loss, patch_loss
from fewsight.methods.simclr import contrastive_loss
from fewsight.nn.projectors import DinoHead
from tests.tiny import VIT, assert_same_tensors, assert_same_value_and_gradients, make_trainer, snapshot


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def lightly():
    from lightly import loss

    return loss


def naive_dino(student, teacher, centre, student_temperature, teacher_temperature):
    terms = [
        -(
            ((target - centre) / teacher_temperature).softmax(0)
            * (logits / student_temperature).log_softmax(0)
        ).sum()
        for i, teacher_view in enumerate(teacher)
        for j, student_view in enumerate(student)
        if i != j
        for target, logits in zip(teacher_view, student_view, strict=True)
    ]
    return sum(terms) / len(terms)


@pytest.mark.parametrize("views", [2, 3, 8])
def test_dino_equals_a_naive_loop_as_the_centre_moves(views):
    targets = TeacherTargets(DinoConfig(), 16)
    for _ in range(3):
        student, teacher = torch.rand(views, 5, 16, requires_grad=True), torch.rand(2, 5, 16)
        ours = dino_loss(student, targets(teacher, 0.04), 0.1)
        assert_same_value_and_gradients(
            ours, naive_dino(student, teacher, targets.centre, 0.1, 0.04), [student]
        )
        centre = 0.9 * targets.centre + 0.1 * teacher.mean(dim=(0, 1))
        targets.after_step()
        torch.testing.assert_close(targets.centre, centre)


@pytest.mark.sweep
@pytest.mark.parametrize("views", [2, 3, 8])
def test_dino_equals_lightlys_as_the_centre_moves(views, lightly):
    targets, theirs = TeacherTargets(DinoConfig(), 16), lightly.DINOLoss(16)
    for _ in range(3):
        student, teacher = torch.rand(views, 5, 16, requires_grad=True), torch.rand(2, 5, 16)
        ours = dino_loss(student, targets(teacher, 0.04), 0.1)
        assert_same_value_and_gradients(
            ours, theirs(list(teacher), list(student), teacher_temp=0.04), [student]
        )
        targets.after_step()
        torch.testing.assert_close(targets.centre, theirs.center.flatten())


@pytest.mark.sweep
def test_dino_head_equals_lightlys():
    from lightly.models.modules import DINOProjectionHead

    ours, theirs = (
        DinoHead((6, 12, 12, 4), 9, batch_norm=False, train_gain=False),
        DINOProjectionHead(6, 12, 4, 9),
    )
    theirs.layers.load_state_dict(ours.mlp.state_dict())
    (directions,) = (parameter for parameter in theirs.last_layer.parameters() if parameter.requires_grad)
    directions.data.copy_(ours.last_layer.directions)
    x = torch.randn(5, 6)
    torch.testing.assert_close(ours(x), theirs(x))


def test_sinkhorn_equals_the_plain_algorithm_and_survives_extremes():
    scores = torch.randn(12, 5, dtype=torch.float64) * 5
    plan = scores.exp() / scores.exp().sum()
    for _ in range(3):
        plan = plan / plan.sum(dim=0) / 5
        plan = plan / plan.sum(dim=1, keepdim=True) / 12
    torch.testing.assert_close(sinkhorn(scores), plan * 12)
    torch.testing.assert_close(sinkhorn(scores.float() * 1000).sum(dim=1), torch.ones(12))


@pytest.mark.sweep
def test_patch_loss_and_koleo_equal_lightlys(lightly):
    masks = torch.rand(2, 4, 9) < 0.4
    masks[0, 0] = False
    student, teacher = torch.rand(int(masks.sum()), 16, requires_grad=True), torch.rand(int(masks.sum()), 16)
    theirs = lightly.IBOTPatchLoss(16)(teacher, student, masks.view(8, 3, 3), teacher_temp=0.04)
    assert_same_value_and_gradients(
        patch_loss(student, (teacher / 0.04).softmax(1), masks, 0.1), theirs, [student]
    )
    assert_same_value_and_gradients(koleo_loss(student), lightly.KoLeoLoss()(student), [student])


@pytest.mark.sweep
def test_simclr_byol_and_barlow_equal_lightlys(lightly):
    z, targets = torch.randn(2, 7, 6, requires_grad=True), torch.randn(2, 7, 6)
    assert_same_value_and_gradients(contrastive_loss(z, 0.2), lightly.NTXentLoss(0.2)(*z), [z])
    assert_same_value_and_gradients(barlow_loss(z, 0.005), lightly.BarlowTwinsLoss(0.005)(*z), [z], 1e-4)
    cosine = lightly.NegativeCosineSimilarity()
    theirs = 2 * (cosine(z[0], targets[1]) + cosine(z[1], targets[0]))
    assert_same_value_and_gradients(byol_loss(z, targets), theirs, [z])


def reference_settings(name):
    own = {
        "balance": "centring",
        "head_batch_norm": False,
        "student_temperature": 0.1,
        "teacher_temperature": 0.04,
    }
    return {f"{name}.{key}": value for key, value in own.items()} | {"views.local_crops": 2}


def test_dino_steps_equal_a_plain_training_loop():
    schedules = {"dino.freeze_last_layer": "1epochs", "optim.weight_decay_end": 0.4, "optim.clip": 0.5}
    settings = reference_settings("dino") | schedules | {"dino.momentum": 0.9, "optim.warmup": "2steps"}
    trainer, timeline = make_trainer("dino", settings | {"optim.lr": 1e-3}, backbone=VIT)
    method = trainer.method
    student = copy.deepcopy(torch.nn.ModuleList([method.student, method.criterion.head]))
    teacher, centre = copy.deepcopy(student), torch.zeros(32)
    trained = [parameter for parameter in student.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(
        [{"params": [p for p in trained if (p.ndim > 1) == decay]} for decay in (True, False)]
    )
    for step in range(6):
        views, cosine = trainer.feed.batch(method, step).views, (1 + np.cos(np.pi * step / 5)) / 2
        lr = 1e-3 * step / 2 if step < 2 else 1e-6 + (1e-3 - 1e-6) * (1 + np.cos(np.pi * (step - 2) / 3)) / 2
        for group, decay in zip(optimiser.param_groups, (0.4 - 0.36 * cosine, 0), strict=True):
            group.update(lr=lr, weight_decay=decay)
        with torch.no_grad():
            targets = torch.stack([teacher[1](teacher[0](view).pooled) for view in views[:2]])
        loss = naive_dino([student[1](student[0](view).pooled) for view in views], targets, centre, 0.1, 0.04)
        centre = 0.9 * centre + 0.1 * targets.mean(dim=(0, 1))
        optimiser.zero_grad()
        loss.backward()
        for parameter in trained:
            parameter.grad *= min(1, 0.5 / (parameter.grad.norm() + 1e-6))
        if step < 2:
            student[1].last_layer.directions.grad = None
        optimiser.step()
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.data = (1 - 0.1 * cosine) * slow.data + 0.1 * cosine * fast.data
        assert trainer.step(timeline.at(step))["loss"] == pytest.approx(loss.item(), rel=1e-4)
    for ours, theirs in (
        (method.teacher.pos_embed, teacher[0].pos_embed),
        (method.criterion.targets.centre, centre),
    ):
        torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)
    torch.testing.assert_close(method.criterion.head.last_layer.directions, student[1].last_layer.directions)


def test_ibot_equals_a_naive_loop_and_keeps_two_centres():
    trainer, timeline = make_trainer("ibot", reference_settings("ibot") | {"ibot.patch_temperature": 0.07})
    method, batch = trainer.method, trainer.feed.batch(trainer.method, 0)
    heads, masks = method.criterion, batch.drawn["masks"]
    teacher = [method.teacher(view) for view in batch.views[:2]]
    student = [method.student(batch.views[v], replace=(masks[:, v], method.mask_token)) for v in range(2)]
    student += [method.student(view) for view in batch.views[2:]]
    teacher_cls = torch.stack([heads.teacher_head(output.pooled) for output in teacher])
    teacher_patches = torch.stack([heads.teacher_head(output.tokens) for output in teacher])
    expected = naive_dino([heads.head(output.pooled) for output in student], teacher_cls, 0, 0.1, 0.04)
    for image, view, patch in masks.nonzero():
        target, logits = teacher_patches[view, image, patch], heads.head(student[view].tokens[image])[patch]
        cross_entropy = functional.cross_entropy(logits / 0.1, (target / 0.07).softmax(0))
        expected = expected + cross_entropy / masks[image, view].sum() / (2 * len(batch))
    assert_same_value_and_gradients(
        sum(method(batch, timeline.at(3)).values()), expected, method.parameters(), 1e-3
    )
    method.after_step(timeline.at(3))
    torch.testing.assert_close(heads.targets.centre, 0.1 * teacher_cls.mean(dim=(0, 1)))
    torch.testing.assert_close(method.patch_targets.centre, 0.1 * teacher_patches.mean(dim=(0, 1, 2)))


@pytest.mark.parametrize("depth", [0, 2])
def test_sgc_is_the_weighted_dino_loss_on_pooled_graphs(depth):
    own = {"sgc.alpha": 0.5, "sgc.beta": 0.3, "sgc.neighbours": 5, "sgc.depth": depth, "sgc.outputs": 24}
    trainer, timeline = make_trainer("dino+sgc", reference_settings("dino") | own, backbone=VIT)
    method, batch = trainer.method, trainer.feed.batch(trainer.method, 0)
    sgc = method.regulariser

    def summary(nodes, graph):
        # A node is its own nearest, and local views have only three others.
        joined = torch.cdist(nodes, nodes).argsort(dim=1)[:, :6]
        for index, layer in enumerate(graph.layers):
            nodes = layer.linear((nodes.relu() if index else nodes)[joined].mean(dim=1))
        return nodes.mean(dim=0)

    def logits(backbone, head, graph, views):
        outputs = [backbone(view) for view in views]
        if graph is None:
            return [head(output.pooled) for output in outputs]
        return [head(torch.stack([summary(nodes, graph) for nodes in output.tokens])) for output in outputs]

    expected = 0
    for weight, heads, graphs in (
        (0.5, method.criterion, (None, None)),
        (0.3, sgc.criterion, (sgc.graph, sgc.teacher_graph)),
    ):
        student = logits(method.student, heads.head, graphs[0], batch.views)
        teacher = logits(method.teacher, heads.teacher_head, graphs[1], batch.views[:2])
        expected = expected + weight * naive_dino(student, teacher, 0, 0.1, 0.04)
    assert student[0].shape[-1] == 24
    assert_same_value_and_gradients(
        sum(method(batch, timeline.at(3)).values()), expected, method.parameters(), 1e-3
    )


def trained_backbone(name, settings):
    trainer, timeline = make_trainer(name, settings | {"backbone.drop_path": 0.2}, backbone=VIT)
    for step in range(timeline.steps):
        trainer.step(timeline.at(step))
    return snapshot(trainer.method.encoder())


def test_sgc_at_beta_zero_trains_the_backbone_exactly_as_dino_does():
    plain = trained_backbone("dino", {})
    assert_same_tensors(trained_backbone("dino+sgc", {"sgc.beta": 0}), plain)
    # Also with the graph really computed: it disturbs neither the initial weights nor any random draw.
    faint, full = (trained_backbone("dino+sgc", {"sgc.beta": beta})["pos_embed"] for beta in (1e-12, 1))
    assert (faint - plain["pos_embed"]).abs().max() < 1e-5 < 1e-3 < (full - plain["pos_embed"]).abs().max()

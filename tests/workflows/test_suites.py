import json

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

import fewsight
from fewsight.core.messages import collect_notices
from fewsight.data.suites.published import SUITES
from fewsight.evaluation.suites import task_split
from fewsight.heads import sgd
from tests.pictures import striped, write_class_folders, write_vtab_task


def save(path, kind):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(striped(np.random.default_rng(list(path.as_posix().encode())), kind, 8)).save(path)


def test_vtab_tunes_on_its_200_refits_on_all_and_labels_a_partial_mean(tmp_path, monkeypatch):
    for name in ("cifar_100", "dtd", "eurosat"):
        write_vtab_task(tmp_path / name)
    sizes = []
    train_weights = sgd.sgd_linear_weights

    def spy(train, classes, rates, *rest):
        sizes.append((len(train), len(rates)))
        return train_weights(train, classes, rates, *rest)

    monkeypatch.setattr(sgd, "sgd_linear_weights", spy)
    result = fewsight.evaluate(tmp_path, "pixels", settings={"probe.sgd_epochs": 20})
    rows = {row.dataset: row for row in result.results}
    assert sizes == [(12, len(sgd.SGD_RATES)), (18, 1)] * 3 and rows["dtd"].n == 9
    means = ["natural mean (2 of 7 tasks)", "specialised mean (1 of 4 tasks)", "vtab-1k mean (3 of 19 tasks)"]
    assert list(rows) == ["cifar", "dtd", "eurosat", *means]
    assert rows[means[2]].value == pytest.approx(np.mean([row.value for row in result.results[:3]]))
    # The third class is only in the validation list, and is learnt all the same.
    assert rows["dtd"].value > 2 / 3 and rows["dtd"].baseline == pytest.approx(1 / 3)
    assert len(result.skipped) == 16 and "PETL-ViT" in result.skipped[0].reason
    assert any("18 training images, not 1,000" in notice for notice in result.notices)


def test_the_suites_have_the_papers_tasks():
    assert {name: len(suite.tasks) for name, suite in SUITES.items()} == {
        "vtab-1k": 19, "recognition-15": 15, "remote-sensing": 4, "sgc": 6,
    }  # fmt: skip


def lay_out(name, root):
    """Two classes, with two training images and one test image each."""
    for split, numbers in (("train", (0, 1)), ("test", (2,))):
        items = [(kind, f"{'ab'[kind]}_{number}") for kind in (0, 1) for number in numbers]
        image, index, line = {
            "food101": ("images/{c}/{n}.jpg", f"meta/{split}.txt", "{c}/{n}"),
            "dtd": ("images/{c}/{n}.jpg", f"labels/{split}1.txt", "{c}/{n}.jpg"),
            "pets": ("images/{n}.jpg", f"annotations/{split.replace('train', 'trainval')}.txt", "{n} 1 1 1"),
            "infograph": ("infograph/{c}/{n}.jpg", f"infograph_{split}.txt", "infograph/{c}/{n}.jpg 7"),
            "cars": (
                f"cars_{split}/{{n}}.jpg",
                "devkit/cars_train_annos.mat" if split == "train" else "cars_test_annos_withlabels.mat",
                "",
            ),
            "inat18": ("all/{n}.jpg", f"{split.replace('test', 'val')}2018.json", ""),
        }[name]
        for kind, stem in items:
            save(root / image.format(c=stem[0], n=stem), kind)
        (root / index).parent.mkdir(exist_ok=True)
        (root / index).write_text("\n".join(line.format(c=stem[0], n=stem) for _, stem in items))
        if name == "cars":
            rows = np.array([(kind, f"{stem}.jpg") for kind, stem in items], [("class", "O"), ("fname", "O")])
            savemat(root / index, {"annotations": rows})
        elif name == "inat18":
            images = [{"id": stem, "file_name": f"all/{stem}.jpg"} for _, stem in items]
            labels = [{"image_id": stem, "category_id": kind} for kind, stem in reversed(items)]
            (root / index).write_text(json.dumps({"images": images, "annotations": labels}))
    if name == "dtd":
        (root / "labels/val1.txt").write_text("")


def task_named(suite, name):
    return next(task for task in SUITES[suite].tasks if task.name == name)


@pytest.mark.parametrize("name", ["food101", "dtd", "pets", "infograph", "cars", "inat18"])
def test_each_usual_layout_is_read_with_its_split(name, tmp_path):
    task = task_named("recognition-15", name)
    lay_out(name, tmp_path / task.folders[0])
    split = task_split(task, tmp_path)
    assert split.train.y(split.target).tolist() == [0, 0, 1, 1]
    assert split.test.y(split.target).tolist() == [0, 1] and "a_2" in split.test.paths[0]


def test_unpublished_classes_and_splits_are_seeded_and_said(tmp_path):
    for number in range(30):
        for part in ("train", "val"):
            save(tmp_path / f"imagenet/{part}/n{number:03}/{part}.png", number)
    write_class_folders(tmp_path / "NWPU-RESISC45", per_class=10)
    with collect_notices() as notices:
        drawn, split = (task_split(task_named("sgc", name), tmp_path) for name in ("imagenet-25", "resisc45"))
    assert len(drawn.classes) == len(drawn.test) == 25 and (len(split.train), len(split.test)) == (24, 6)
    assert sum("seeded" in notice for notice in notices) == 2


def test_torchvision_fetches_what_it_can_and_a_dropped_download_is_named(tmp_path, monkeypatch, cli):
    def dropped(*_, **__):
        raise ConnectionError("reset")

    monkeypatch.setattr(datasets, "EuroSAT", dropped)
    command = (
        "evaluate",
        tmp_path,
        "--suite",
        "remote-sensing",
        "--download",
        "--encoder",
        "pixels",
        "--json",
    )
    assert (outcome := cli(*command)).code == 2 and "could not be downloaded" in outcome.err
    monkeypatch.setattr(datasets, "EuroSAT", lambda *_, **__: write_class_folders(tmp_path / "eurosat/2750"))
    task, mean = cli(*command).json["results"]
    assert (
        mean["dataset"] == "remote-sensing mean (1 of 4 tasks)"
        and mean["deviation"] == task["deviation"] is not None
    )

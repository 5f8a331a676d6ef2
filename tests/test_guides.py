"""The commands of the guides and of the README, run on made-up data with tiny encoders and budgets."""

import csv
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import rasterio
from PIL import Image

from tests.labelling import kind_of, labelling, write_pool
from tests.painted import COLOURS, write_painted, write_parts
from tests.pictures import striped, write_class_folders, write_leaves
from tests.released_models import save_released
from tests.specimens import save, write_fields, write_shot, write_table

GUIDES = Path(__file__).parent.parent / "docs" / "guides"
CLASSES = ("Emerald", "Tsavorite", "Diopside")
FLOWERS = ("daisy", "roses", "tulips")
SIDE, TILES = 16, 12
PLACE = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)


def blocks_of(guide, language):
    return re.findall(rf"```{language}\n(.*?)```", (GUIDES / guide).read_text("utf-8"), re.DOTALL)


def commands_of(guide):
    """Every line of an ``sh`` block, and the lines of a ``console`` block that follow a prompt."""
    commands = []
    for language, block in blocks_of(guide, "(sh|console)"):
        commands += block.splitlines() if language == "sh" else re.findall(r"^\$ (.*)", block, re.MULTILINE)
    return [shlex.split(command, comments=True) for command in commands]


def label_three_screens(words, model, classes_of):
    data, *options = words
    options = {
        flag.removeprefix("--"): value for flag, value in zip(options[::2], options[1::2], strict=True)
    }
    with labelling(Path(data), encoder=model, **options) as user:
        for _ in range(3):
            user.answer(classes_of)
    return user.result


@pytest.fixture
def follow(cli, tmp_path_factory, tmp_path, monkeypatch):
    """Runs a guide's command in an empty folder, with a tiny model wherever it would download one."""
    model = save_released(tmp_path_factory.mktemp("model"), "dinov2")
    monkeypatch.chdir(tmp_path)

    def call(words, classes_of=kind_of):
        assert words[0] == "fewsight"
        if words[1] == "label":
            return label_three_screens(words[2:], model, classes_of)
        cheaper = {
            "facebook/dinov2-small": model,
            "10m": "2steps",
            "2m": "2steps",
            "3m": "40steps",
            "64": str(SIDE),
        }
        words = [cheaper.get(word, word) for word in words[1:]]
        if words[0] in ("compare", "curate", "run") and "--encoder" not in words:
            words += ["--encoder", model]
        if words[0] == "run" and "--budget" not in words:
            words += ["--budget", "2steps"]
        if words[0] == "compare":
            words += ["--permutations", "99", "--probe", "logistic"]
        outcome = cli(*words)
        assert outcome.code == 0, outcome.err
        return outcome

    return call


@pytest.mark.sweep
@pytest.mark.usefixtures("blank_figures")
@pytest.mark.parametrize("page", ["../../README.md", "folder-to-model.md"])
def test_a_page_leads_from_a_folder_to_an_onnx_prediction(page, follow, capsys, monkeypatch):
    write_class_folders(Path("flowers"), FLOWERS)
    write_pool(Path("leaves"), 100)
    Path("new-photos").mkdir()
    rng = np.random.default_rng(1)
    for kind, name in enumerate(("a.jpg", "b.jpg", "c.jpg")):
        Image.fromarray(striped(rng, kind, 24)).save(Path("new-photos", name), quality=95)

    for words in commands_of(page):
        # The demo is no step on the way, and has tests of its own.
        if words[0] == "fewsight" and words[1] != "demo":
            follow(words)

    header, *rows = csv.reader(Path("predictions.csv").read_text("utf-8-sig").splitlines())
    assert ",".join(header) in (GUIDES / page).read_text("utf-8")
    assert [row[1] for row in rows] == list(FLOWERS)
    *with_fewsight, with_onnx = blocks_of(page, "python")
    for code in with_fewsight:
        exec(code, {})
        assert capsys.readouterr().out.split()[0] == FLOWERS[0]
    shutil.rmtree("best")
    monkeypatch.syspath_prepend(Path.cwd())
    assert "fewsight" not in with_onnx
    exec(with_onnx, {})
    for module in ("model", "model.load"):
        sys.modules.pop(module, None)
    label, probability, _ = capsys.readouterr().out.split()
    assert label == FLOWERS[0]
    assert float(probability) == pytest.approx(float(rows[0][2]), abs=0.02)


@pytest.mark.sweep
@pytest.mark.usefixtures("blank_figures")
def test_the_guide_to_labelling(follow):
    write_pool(Path("leaves"), 200)

    _, made, _, updated = map(follow, commands_of("labelling.md"))

    assert "on 20 test images" in " ".join(made.out.split())
    assert "on 40 test images" in " ".join(updated.out.split())


def stone(rng, kind):
    pixels = np.full((32, 32, 3), 235, np.uint8)
    pixels[8:24, 8:24] = striped(rng, kind, 16)
    return Image.fromarray(pixels)


@pytest.mark.sweep
def test_the_guide_to_a_small_labelled_set(follow):
    rng, book = np.random.default_rng(0), openpyxl.Workbook()
    header = re.search(r"^\| (Specimen.*) \|$", (GUIDES / "small-labelled-set.md").read_text("utf-8"), re.M)
    for row in (["Green stones"], [], header[1].split(" | ")):
        book.active.append(row)
    Path("stones/photos").mkdir(parents=True)
    Path("new-stones").mkdir()
    for number in range(24):
        stone(rng, number // 8).save(f"stones/photos/IMG_{number}.png")
        book.active.append([f"S-{number // 2}", f"IMG_{number}.png", CLASSES[number // 8], 0.5])
    book.save("stones/Stone list.xlsx")
    for kind, name in enumerate(CLASSES):
        stone(rng, kind).save(f"new-stones/{name}.png")

    inspected, compared, *_ = map(follow, commands_of("small-labelled-set.md"))

    assert "3 classes of 8. 12 groups" in " ".join(inspected.out.split())
    assert "beats shuffled labels" in " ".join(compared.out.split())
    _, *rows = openpyxl.load_workbook("predictions.xlsx").active.values
    assert [row[:2] for row in rows] == [(f"{name}.png", name) for name in sorted(CLASSES)]


@pytest.mark.sweep
@pytest.mark.usefixtures("blank_figures")
def test_the_guide_to_the_next_model(follow):
    old = ("miner", "phoma", "rust")
    write_leaves(Path("leaves"), dict.fromkeys(old, 16), seed=1)
    write_leaves(Path("march"), dict.fromkeys(old, 8) | {"blight": 14}, seed=2)
    write_leaves(Path("april"), dict.fromkeys([*old, "blight"], 10), seed=3)
    Path("incoming").mkdir()
    for file in Path("march").glob("*/*"):
        shutil.copy(file, Path("incoming", f"{file.parent.name}{file.name}"))

    said = []
    for words in commands_of("next-model.md"):
        if "--update" in words:
            shutil.copytree("march", "leaves", dirs_exist_ok=True)
        said.append(follow(words).out)

    _, unlabelled, similar, labelled, updated, compared = said
    assert "The batch has changed" in unlabelled and "similar.html" in similar
    assert "does not know “blight”" in labelled and "Replace the earlier model" in updated
    assert "new beats old" in compared


@pytest.mark.sweep
@pytest.mark.usefixtures("blank_figures")
def test_the_guide_to_specimens(follow):
    rng = np.random.default_rng(0)
    for plate in range(3):
        write_fields(Path(f"screen/plate{plate}"), "A{well:02}_s{site}_w{channel}.tif", seed=plate)
    wells = [(f"plate{plate}", f"A0{well + 1}", "ab"[well // 3]) for plate, well in np.ndindex(3, 6)]
    write_table(Path("screen/plate map.csv"), "plate,well,label", wells)
    for number, view in np.ndindex(16, 3):
        folder = Path("leaves" if number < 14 else "new-leaves")
        save(folder / f"L-{number:04}_{'abc'[view]}.jpg", striped(rng, number % 2))
    write_table(
        Path("leaves/grades.csv"), "Specimen,label", [(f"L-{at:04}", "ab"[at % 2]) for at in range(14)]
    )
    for site, burst, frame in np.ndindex(3, 6, 3):
        path = Path("traps", ("oak", "gate", "brook")[site], ("elk", "fox")[burst % 2], f"{burst}{frame}.JPG")
        write_shot(path, striped(rng, burst % 2), 90_000 * site + 900 * burst + frame)

    said = [" ".join(follow(words).out.split()) for words in commands_of("specimens.md")]

    screen, phenotype, grader, _, traps, spotter = said
    assert (
        "3 channels (w1, w2, w3)" in screen and "of 18 wells" in phenotype and "On a new plate" in phenotype
    )
    assert "of 14 specimens" in grader
    rows = csv.reader(Path("grades.csv").read_text("utf-8-sig").splitlines())
    assert [row[:2] for row in rows] == [["group", "label"], ["L-0014", "a"], ["L-0015", "b"]]
    assert "18 groups of 3 images, by the burst" in traps and "On a new batch" in spotter


def write_tinted_leaves(folder, count, seed):
    """Return Label Studio's tasks for leaves whose red is rust and whose blue is phoma. Green is severity."""
    rng, tasks = np.random.default_rng(seed), []
    for number in range(count):
        has_rust, has_phoma, stars = number % 2, number // 2 % 2, number % 5 + 1
        tint = np.array([150 * has_rust, 35 * stars, 150 * has_phoma])
        save(folder / f"{number}.png", (rng.uniform(0, 70, (24, 24, 3)) + tint).astype(np.uint8))
        ticked = ["rust"] * has_rust + ["phoma"] * has_phoma
        fields = [{"from_name": "severity", "type": "rating", "value": {"rating": stars}}]
        fields += [{"from_name": "stress", "type": "choices", "value": {"choices": ticked}}] * bool(ticked)
        data = {"image": f"/data/upload/1/8f3a2b1c-{number}.png"}
        tasks.append({"id": number, "data": data, "annotations": [{"result": fields}]})
    return tasks


@pytest.mark.sweep
@pytest.mark.usefixtures("blank_figures")
def test_the_guide_to_a_labelling_tools_export(follow):
    tasks = write_tinted_leaves(Path("leaves"), 60, seed=0)
    Path("leaves/project-1.json").write_text(json.dumps(tasks), "utf-8")
    write_tinted_leaves(Path("new-leaves"), 4, seed=1)

    inspected, *_ = map(follow, commands_of("labelling-tool.md"))

    assert inspected.out.splitlines()[-1] in (GUIDES / "labelling-tool.md").read_text("utf-8")
    stresses, grades = (
        [row["label"] for row in csv.DictReader(Path(name).read_text("utf-8-sig").splitlines())]
        for name in ("stresses.csv", "severity.csv")
    )
    assert stresses == ["", "rust", "phoma", "phoma;rust"]
    assert grades == ["1", "2", "3", "4"]


@pytest.mark.sweep
def test_the_guide_to_inspecting_parts(follow):
    write_parts(Path("parts/good"), range(20))
    write_parts(Path("checked/good"), range(20, 30))
    write_parts(Path("checked/rust"), range(30, 40), has_spots=True)
    write_parts(Path("today"), range(40, 43), has_spots=True)

    made, *_ = map(follow, commands_of("inspecting-parts.md"))

    assert "Its threshold was set on 20 good images" in " ".join(made.out.split())
    assert Path("today.csv").read_text("utf-8-sig").count(",anomaly,") == 3
    assert Path("heatmaps/40.overlay.jpg").exists() and Path("model/model.onnx").exists()


@pytest.mark.sweep
def test_the_guide_to_masks(follow):
    write_painted(Path("leaves"), range(10), stored=COLOURS.__getitem__)
    Path("leaves/classes.txt").write_text(blocks_of("masks.md", "text")[1], "utf-8")
    (true,) = write_painted(Path("new-leaves"), [20], "{}.png", None)

    for words in commands_of("masks.md"):
        follow(words)

    assert Path("shares.csv").read_text("utf-8-sig").startswith("path,background,leaf,symptom,unfamiliar")
    assert np.mean(np.array(Image.open("new-masks/20.png")) == COLOURS[true]) > 0.9


def kind_at(top, left):
    return (top + 2 * left) // SIDE % 3


def write_scene(path, rng, tiles):
    corners = range(0, tiles * SIDE, SIDE)
    lines = [np.hstack([striped(rng, kind_at(top, left), SIDE, 13) for left in corners]) for top in corners]
    values = np.moveaxis(np.vstack(lines), 2, 0).astype(np.uint16) * 20
    with rasterio.open(path, "w", "GTiff", *values.shape[:0:-1], 13, "EPSG:32633", PLACE, "uint16") as file:
        file.write(values)


def class_of_tile(path):
    return CLASSES[kind_at(*map(int, Path(path).stem.split("_")[-2:]))]


def fill_in(table):
    header, *rows = csv.reader(table.read_text("utf-8").splitlines())
    for row in rows:
        row[1] = class_of_tile(row[0])
    with table.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([header, *rows])


@pytest.mark.sweep
def test_the_guide_to_large_scenes(follow):
    rng = np.random.default_rng(0)
    Path("scenes").mkdir()
    write_scene("scenes/north.tif", rng, TILES)
    write_scene("east.tif", rng, 3)

    for words in commands_of("large-scenes.md"):
        outcome = follow(words, class_of_tile)
        if "--to-label" in words:
            assert "Fill in the label column" in outcome.out
            fill_in(Path(words[words.index("--out") + 1]))

    assert "Read 30 labels" in outcome.err and "Read 60 labels" in outcome.err
    assert "left out" not in outcome.err
    with rasterio.open("east-classes.tif") as found, rasterio.open("east.tif") as scene:
        assert (found.crs, found.bounds) == (scene.crs, scene.bounds)
        names = [sorted(CLASSES)[code - 1] for code in found.read(1).ravel()]
    corners = range(0, 3 * SIDE, SIDE)
    assert names == [CLASSES[kind_at(top, left)] for top in corners for left in corners]

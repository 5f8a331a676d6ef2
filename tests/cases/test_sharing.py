"""What is made for sharing holds counts, and no file name, path, group or pixel."""

import re
import shutil
import sys
from pathlib import Path

import pytest

import fewsight
from tests.pictures import write_class_folders
from tests.small_runs import RUN, SETTINGS, STUDY, write_scaling_runs

pytestmark = pytest.mark.usefixtures("network_wins")

PICTURE = 'src="data:image/jpeg'


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A table with absolute paths, groups, a missing and a damaged image. All its names say "private"."""
    home = tmp_path_factory.mktemp("work") / "private clinic"
    images = write_class_folders(home / "private-scans", per_class=8, side=16)
    files = [file.rename(file.with_name(f"private-{file.name}")) for file in sorted(images.rglob("*.png"))]
    files += [images / "ash/private-lost.png", images / "ash/private-cut.png"]
    files[-1].write_bytes(files[0].read_bytes()[:60])
    rows = [f"{file},{file.parent.name},private-person-{number // 2}" for number, file in enumerate(files)]
    (home / "private-table.csv").write_text("\n".join(["path,label,group", *rows]))
    fewsight.run(home / "private-table.csv", home / "private-run", **RUN)
    return home


def make(kind, home):
    table, out = home / "private-table.csv", home / f"private-{kind}"
    if out.exists():
        return out
    if kind == "pretrain":
        settings = {key: value for key, value in SETTINGS.items() if not key.startswith("backbone")}
        fewsight.pretrain(
            table, out, method="simclr", init=home / "private-run", budget="2steps", settings=settings
        )
    elif kind == "compare":
        fewsight.compare(table, [home / "private-run", "pixels"], probe="logistic", permutations=19, out=out)
    elif kind == "sensitivity":
        fewsight.sensitivity(table, encoder=home / "private-run", edit="spots", label="ash", out=out)
    elif kind == "scaling":
        write_scaling_runs(home / "private-runs.csv")
        fewsight.scaling(home / "private-runs.csv", "effective-original", out=out)
    else:
        shutil.copyfile(table, home / "images.csv")
        (home / "study.toml").write_text(STUDY.replace('"images"', '"images.csv"'))
        fewsight.study(home / "study.toml", out, device="cpu")
    return out


def words_of(page):
    return re.sub(r'"data:image/[^"]*"', "", page.read_text("utf-8"))


@pytest.mark.parametrize(
    ("kind", "format"), [pytest.param("run", "onnx", marks=pytest.mark.sweep), ("pretrain", "timm")]
)
@pytest.mark.sweep
def test_an_export_names_nothing_of_the_user_or_the_machine(home, tmp_path, kind, format):
    out = fewsight.export(make(kind, home), tmp_path / "model", format=format).out
    secrets = ["private", str(tmp_path), sys.prefix, str(Path(fewsight.__file__).parent)]
    for file in out.iterdir():
        assert not [secret for secret in secrets if secret.encode() in file.read_bytes()], file.name
    assert "Files left out: 2." in (out / "README.md").read_text("utf-8")


@pytest.mark.parametrize("kind", ["run", "compare"])
def test_a_report_has_relative_paths_and_says_that_it_shows_images(home, kind):
    page = make(kind, home) / "report.html"
    text = words_of(page)
    assert str(home.parent) not in text and "private-scans/ash/private-cut.png" in text
    assert PICTURE in page.read_text("utf-8") and "This page shows your images" in text


@pytest.mark.parametrize(
    "kind",
    [
        "run",
        "compare",
        *(
            pytest.param(kind, marks=pytest.mark.sweep)
            for kind in ("pretrain", "sensitivity", "scaling", "study")
        ),
    ],
)
def test_a_report_without_images_names_nothing_and_leaves_the_full_one(home, cli, kind):
    folder = make(kind, home)
    full = (folder / "report.html").read_bytes()
    outcome = cli("report", folder, "--no-images", "--json")
    assert outcome.code == 0, outcome.err
    page = Path(outcome.json["report"])
    text = words_of(page)
    assert "<table" in text and PICTURE not in page.read_text("utf-8")
    assert not re.findall(r".{0,40}(?:private|shows your images).{0,40}", text)
    assert (folder / "report.html").read_bytes() == full


def test_a_notice_is_stored_with_its_kind_count_and_examples(home):
    result = fewsight.run(home / "private-table.csv", home / "private-run", **RUN).model_dump()
    assert "notice_records" in result
    record = next(each for each in result["notice_records"] if each["kind"] == "files left out")
    assert record["count"] == 2 and "private-cut.png" in " ".join(record["examples"])
    assert len(result["notice_records"]) == len(result["notices"])


@pytest.mark.parametrize("as_data", [True, False])
@pytest.mark.first_case
def test_a_file_of_features_is_not_named_in_a_shared_report(home, tmp_path, monkeypatch, cli, as_data):
    monkeypatch.chdir(tmp_path)
    table, features = home / "private-table.csv", "private-cohort.npz"
    fewsight.embed(table, "pixels", features)
    given = (features,) if as_data else (table, features)
    fewsight.compare(*given, probe="logistic", permutations=0, out="out")
    outcome = cli("report", "out", "--no-images", "--json")
    assert outcome.code == 0 and "private" not in words_of(Path(outcome.json["report"]))

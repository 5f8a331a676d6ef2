"""A study on other data, in part, or with other settings: its names and its report stay true."""

import json
from pathlib import Path

import pytest

import fewsight
from fewsight.core.errors import FewsightError
from fewsight.core.recipe_files import built_in_recipes
from fewsight.workflows.study import fetching
from fewsight.workflows.study.result import read_study_rows
from fewsight.workflows.study.sources import StudyData
from fewsight.workflows.study.spec import read_study
from tests.pictures import write_class_folders
from tests.studies import write_study

pytestmark = pytest.mark.usefixtures("blank_figures")

TEXT = """
    seeds = [0]
    method = "simclr"
    images = 4000
    evaluate = [
        { data = "elsewhere", protocol = "linear" },
        { protocol = "knn" },
        { suite = "vtab-1k", protocol = "knn" },
    ]

    [[experiment]]
    name = "sizes"
    axes.pool = [{ name = "all" }, { name = "random 2k", subset = 2000 }]
    axes.set = [{ name = "first" }, { name = "second", data = "second" }]
    exclude = [{ set = "second", pool = "all" }]
    versus = { pool = "random 2k", set = "first" }

    [[experiment]]
    name = "dino"
    method = "dino"
    budget = "2steps"

    [[figure]]
    name = "theirs"
    title = "On elsewhere"
    experiments = ["sizes"]
    x = "pool"
"""


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setattr("fewsight.workflows.study.own_data._SMALLEST_SUBSET", 8)
    write_class_folders(tmp_path / "mine", per_class=15)
    return write_study(tmp_path, TEXT)


def test_one_experiment_runs_on_other_data_under_true_names(study, tmp_path):
    options = {"data": tmp_path / "mine", "settings": {"optim.lr": 0.001}}
    result = fewsight.study(study, tmp_path / "out", experiment="sizes", **options)

    assert [(cell.axes, cell.images) for cell in result.cells] == [
        ({"pool": "all"}, 36),
        ({"pool": "random 18"}, 18),
    ]
    rows = read_study_rows(tmp_path / "out" / "results.csv")[1]
    assert {(row["dataset"], row["protocol"]) for row in rows} == {("mine", "linear"), ("mine", "knn")}
    assert {row["versus"] for row in rows} == {"", "pool=random 18"}
    page = result.report.read_text()
    assert "study, on mine" in page and "optim.lr = 0.001" in page and "elsewhere" not in page

    whole = fewsight.study(study, tmp_path / "out", dry_run=True, **options)
    assert [cell.status for cell in whole.cells] == ["done", "done", "new"]
    other = fewsight.study(study, tmp_path / "out", dry_run=True, experiment=["dino"], **options)
    assert len(other.cells) == 1 and any("sizes" in notice for notice in other.notices)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("subset=10", "axis 'pool'"),
        ("data=mine", "axis 'set'"),
        ("method=dino", "experiment dino"),
        ("budget=1epochs", "experiment dino"),
    ],
)
def test_an_override_that_would_make_a_name_untrue_is_refused(study, setting, named):
    with pytest.raises(FewsightError, match=named):
        read_study(study, [setting])
    others = ["sizes" if "dino" in named else "dino"]
    assert setting.partition("=")[0] in read_study(study, [setting], others).about


def test_a_test_folder_that_only_lies_beside_the_data_goes_by_its_own_name(tmp_path):
    for seed, name in enumerate(("mine", "train", "test")):
        write_class_folders(tmp_path / name, seed=seed)
    sources = StudyData(tmp_path, None)
    assert sources.split("mine", "test").test.name == "test" != sources.split("train", "test").test.name


def test_an_unknown_experiment_is_named(study):
    with pytest.raises(FewsightError, match="sizes"):
        fewsight.study(study, dry_run=True, experiment="size")


def test_a_copy_is_the_same_study_and_replaces_no_file(cli, tmp_path):
    name, path = "graph-consistency-claim", tmp_path / "own.toml"
    cli("study", name, "--copy-to", path)
    copy, built_in = (read_study(each).model_dump(exclude={"home"}) for each in (path, name))
    assert json.dumps(copy) == json.dumps(built_in)

    with pytest.raises(FewsightError, match="alone"):
        fewsight.study(name, copy_to=path, settings=["budget=5steps"])
    path.write_text("# mine")
    with pytest.raises(FewsightError):
        fewsight.study(name, copy_to=path)
    assert path.read_text() == "# mine"


@pytest.mark.sweep
@pytest.mark.parametrize("name", [each for each in built_in_recipes("studies") if "objective" not in each])
def test_every_built_in_study_can_be_planned_on_other_data(name, tmp_path):
    data = write_class_folders(tmp_path / "mine", per_class=60)
    result = fewsight.study(name, data=data, dry_run=True)
    assert not result.missing and {cell.status for cell in result.cells} <= {"new", "waiting"}


def test_a_download_makes_the_missing_folders_alike_each_time(tmp_path, monkeypatch):
    def published(root, download):
        write_class_folders(Path(root, "eurosat/2750"), per_class=20)

    monkeypatch.setattr("torchvision.datasets.EuroSAT", published)
    monkeypatch.setitem(fetching._IMAGES, "eurosat/train", 30)
    study = write_study(tmp_path, 'test = "eurosat/test"\nseeds = [0]')
    options = {"dry_run": True, "settings": {"data": "eurosat/train"}}
    made = []
    for root in (tmp_path / "first", tmp_path / "second"):
        monkeypatch.setenv("FEWSIGHT_DATA", str(root))
        assert "--download" in fewsight.study(study, **options).missing[0] and not root.exists()
        (cell,) = fewsight.study(study, download=True, **options).cells
        assert (cell.status, cell.images) == ("new", 30)
        made.append([{file.name for file in root.glob(f"eurosat/{part}/*/*")} for part in ("train", "test")])
    assert made[0] == made[1] and len(made[0][1]) == 12 and not made[0][0] & made[0][1]

"""GPUs that cannot be used, that run out of memory or that have faults. All of them are imitated."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fewsight
from tests.pictures import write_class_folders
from tests.pretend_device import PretendDevice, is_on_device, pretend_device
from tests.studies import write_study
from tests.tiny import VIT, settings_for
from tests.training.test_loss_curves import MULTI_CROP

MEMORY_ERRORS = {
    "cuda": torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    "mps": RuntimeError("MPS backend out of memory (MPS allocated: 9.02 GB, max allowed: 9.07 GB)"),
    "cpu": RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
    "numpy": MemoryError("Unable to allocate 74.5 GiB for an array"),
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("few") / "images", per_class=5, side=16)


def result_or_error(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except Exception as error:
        return error


def pretrain(images, out, method="simclr", settings=None, backbone=None, **options):
    settings = settings_for(method, backbone) | (settings or {})
    settings.pop("distil.teacher_width", None)
    options |= {"method": method, "budget": "2steps", "settings": settings}
    return result_or_error(fewsight.pretrain, images, out, **options)


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def test_a_gpu_whose_driver_does_not_suit_is_passed_over_with_the_reason(images, monkeypatch, capsys):
    expected = fewsight.embed(images, "random", device="cpu").features
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    result = result_or_error(fewsight.embed, images, "random")
    assert not isinstance(result, Exception)
    assert np.array_equal(result.features, expected)
    assert "Update the driver" in capsys.readouterr().err
    with pytest.raises(fewsight.FewsightError, match="Update the driver"):
        fewsight.embed(images, "random", device="cuda")


def test_a_gpu_that_is_too_old_for_this_pytorch_is_passed_over(images, capsys):
    with pretend_device("cuda") as device, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: (6, 1))
        fewsight.embed(images, "random")
    assert not device.operators
    assert "compute capability, 6.1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("backbone", "bands"),
    [
        (None, 3),
        pytest.param(None, 1, marks=pytest.mark.sweep),
        pytest.param({"backbone.name": "test_resnet", "backbone.size": 64}, 3, marks=pytest.mark.sweep),
    ],
)
def test_batch_norm_on_mps_never_gets_channels_last(backbone, bands, tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(12, 16, 16, bands), dtype=np.uint8)
    forward = torch.nn.BatchNorm2d.forward
    is_plain = []

    def watched(self, maps):
        if is_on_device(maps):
            is_plain.append(maps.is_contiguous())
        return forward(self, maps)

    monkeypatch.setattr(torch.nn.BatchNorm2d, "forward", watched)
    with pretend_device("mps"):
        result = pretrain(pixels, tmp_path / "out", backbone=backbone)
    assert not isinstance(result, Exception)
    assert set(is_plain) == {True}


@pytest.mark.sweep
def test_every_shape_of_a_run_is_compiled(images, tmp_path):
    """In a process of its own, because compiled functions are kept for as long as a process lives."""
    script = """
import json, sys, torch, torch._dynamo, fewsight
compile_for_real = torch.compile
torch.compile = lambda function, **_: compile_for_real(function, backend="eager", dynamic=False)
fewsight.pretrain(sys.argv[1], sys.argv[2], method="dino", budget="2steps", settings=json.loads(sys.argv[3]))
print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""
    pieces = {"optim.batch_size": 8, "optim.accumulate": 3, "speed.compile": "on"}
    settings = json.dumps(settings_for("dino", VIT) | MULTI_CROP | pieces)
    command = [sys.executable, "-c", script, images, tmp_path / "out", settings]
    finished = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert "recompile_limit" not in finished.stderr
    assert int(finished.stdout) > 8


def test_a_compiled_run_gets_pieces_of_one_size(monkeypatch):
    from fewsight.training.defaults import DataFacts
    from fewsight.training.recipe import UserSettings
    from fewsight.training.resolving import resolve

    settings = {"speed.compile": "on", "optim.precision": "bf16"}
    request = UserSettings.read(recipe="dino-imagenet", overrides=settings)
    facts = DataFacts(images=10**6, side=256, bands=3, is_framed=True)
    optim = resolve(request, facts, torch.device("cuda")).optim
    assert optim.accumulate > 1
    assert optim.batch_size % optim.accumulate == 0


@pytest.mark.parametrize("place", MEMORY_ERRORS)
def test_lack_of_memory_in_a_network_is_an_error_for_the_user(place, images, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.Conv2d, "forward", raising(MEMORY_ERRORS[place]))
    error = result_or_error(fewsight.embed, images, "random")
    assert isinstance(error, fewsight.FewsightError)
    assert "ran out of memory" in str(error)
    outcome = cli("embed", images, "--encoder", "random", "--out", tmp_path / "features.npz")
    assert outcome.code == 2
    assert "ran out of memory" in outcome.err


def test_another_runtime_error_is_not_taken_for_lack_of_memory(images, monkeypatch):
    monkeypatch.setattr(torch.nn.Conv2d, "forward", raising(RuntimeError("an illegal memory access")))
    with pytest.raises(RuntimeError, match="illegal"):
        fewsight.embed(images, "random")


def test_no_room_for_the_optimisers_state_names_what_to_lower(images, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.optim.AdamW, "step", raising(MEMORY_ERRORS["cuda"]))
    error = pretrain(images, tmp_path / "out", settings={"optim.name": "adamw"})
    assert isinstance(error, fewsight.FewsightError)
    assert "smaller backbone" in str(error)


@pytest.mark.sweep
def test_a_teachers_features_that_do_not_fit_stay_on_the_host(images, tmp_path, monkeypatch):
    options = {"method": "distil", "teacher": "pixels", "settings": {"optim.name": "sgd", "optim.lr": 0.1}}
    expected = pretrain(images, tmp_path / "cpu", **options)
    width = fewsight.embed(images, "pixels").features.shape[1]
    transfer = PretendDevice.transfer

    def without_room_for_the_table(self, tensor, to_device):
        if to_device and tensor.ndim == 2 and tensor.shape[1] == width and 6 < len(tensor) <= 15:
            raise MEMORY_ERRORS["mps"]
        return transfer(self, tensor, to_device)

    monkeypatch.setattr(PretendDevice, "transfer", without_room_for_the_table)
    with pretend_device("mps"):
        result = pretrain(images, tmp_path / "mps", **options)
    assert not isinstance(result, Exception)
    assert any("teacher's features is on the CPU" in notice for notice in result.notices)
    features = [fewsight.embed(images, each.out).features for each in (expected, result)]
    np.testing.assert_allclose(*features, atol=1e-3)


def test_a_probe_that_does_not_fit_is_trained_on_the_cpu(images, monkeypatch):
    options = {"protocol": "attentive", "settings": {"probe.attentive_epochs": 1}}
    expected = fewsight.evaluate(images, "random", **options)
    cross_entropy = torch.nn.functional.cross_entropy

    def only_on_the_host(logits, *arguments, **options):
        if is_on_device(logits):
            raise MEMORY_ERRORS["cuda"]
        return cross_entropy(logits, *arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "cross_entropy", only_on_the_host)
    with pretend_device("cuda"):
        result = result_or_error(fewsight.evaluate, images, "random", **options)
    assert not isinstance(result, Exception)
    assert [row.value for row in result.results] == [row.value for row in expected.results]
    assert any("probe is on the CPU" in notice for notice in result.notices)


def planned_flops(home, slurm):
    (home / "study.toml").write_text(
        f'data = "images"\nbudget = "2000steps"\nseeds = [0]\n[slurm]\n{slurm}', "utf-8"
    )
    return fewsight.study(home / "study.toml", dry_run=True, executor="slurm").cells[0].flops


@pytest.mark.parametrize(
    ("options", "has_gpu"),
    [
        ('gres = "gpu:1"', True),
        pytest.param('gres = "tmp:10G,gpu:a100:2"', True, marks=pytest.mark.sweep),
        pytest.param("gpus-per-task = 1", True, marks=pytest.mark.sweep),
        pytest.param('gpus = "v100:1"', True, marks=pytest.mark.sweep),
        pytest.param('gres = "gpu:0"', False, marks=pytest.mark.sweep),
        pytest.param('gres = "gpumem:8G", gpu-bind = "none"', False, marks=pytest.mark.sweep),
    ],
)
def test_slurm_jobs_are_sized_for_a_gpu_however_it_is_asked_for(options, has_gpu, images):
    on_gpu = planned_flops(images.parent, "gpus_per_node = 1")
    on_cpu = planned_flops(images.parent, "")
    assert on_gpu != on_cpu
    assert planned_flops(images.parent, f"options = {{{options}}}") == (on_gpu if has_gpu else on_cpu)


def test_a_slurm_job_ends_when_one_of_its_tasks_dies(images, tmp_path, monkeypatch):
    import submitit

    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("fewsight.workflows.study.execute.slurm._queued", set)
    scripts = []

    def refuse(executor, jobs):
        scripts.append(executor._make_submission_file_text("work", "id"))
        raise submitit.core.utils.FailedJobError("There is no cluster.")

    monkeypatch.setattr(submitit.SlurmExecutor, "submit_array", refuse)
    with pytest.raises(fewsight.FewsightError, match="no cluster"):
        fewsight.study(write_study(images.parent, "seeds = [0]"), tmp_path / "out", executor="slurm")
    assert "--kill-on-bad-exit=1" in scripts[0]


@pytest.mark.parametrize(("other_gpu", "nccl_groups"), [("same", 0), ("another", 1)])
def test_nccl_is_only_for_processes_with_a_gpu_each(other_gpu, nccl_groups, images, tmp_path, monkeypatch):
    groups = []

    def start_group(backend, timeout):
        groups.append((backend, timeout))

    def gather(parts, own):
        parts[:] = [own, (own[0], other_gpu)]

    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    stand_ins = {
        "distributed.init_process_group": start_group,
        "distributed.new_group": start_group,
        "distributed.is_nccl_available": lambda: True,
        "distributed.get_world_size": lambda: 2,
        "distributed.get_rank": lambda: 0,
        "distributed.all_gather_object": gather,
        "distributed.broadcast_object_list": lambda *_, **__: None,
        "distributed.destroy_process_group": lambda: None,
        "cuda.set_device": lambda _: None,
        "cuda.get_device_properties": lambda _: SimpleNamespace(uuid="same"),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(f"torch.{name}", stand_in)
    study = write_study(images.parent, "seeds = [0]\nslurm.gpus_per_node = 1")
    fewsight.study(study, dry_run=True, executor="slurm")
    waits = [timeout.total_seconds() for backend, timeout in groups if "nccl" in backend]
    assert len(waits) == nccl_groups
    assert all(seconds <= 3600 for seconds in waits)


@pytest.mark.sweep
def test_only_the_xgboost_probe_needs_xgboost(images):
    script = (
        "import sys; sys.modules['xgboost'] = None; from fewsight.cli.app import main; main(sys.argv[1:])"
    )

    def compare(probe):
        words = ["compare", images, "--encoder", "pixels", "--probe", probe, "--permutations", "0"]
        return subprocess.run([sys.executable, "-c", script, *words], capture_output=True, encoding="utf-8")

    forest = compare("forest")
    assert forest.returncode == 0, forest.stderr
    boosted = compare("xgboost")
    assert boosted.returncode == 2
    assert "--probe forest" in boosted.stderr

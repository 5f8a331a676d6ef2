"""Downloads from a hub of our own on the loopback interface, which can hang up in mid-file."""

import errno
import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download
from torchvision import datasets

from fewsight.encoders.network import NetworkEncoder
from tests.faults.disk import disk, refusing
from tests.pictures import write_class_folders
from tests.released_models import save_released
from tests.studies import write_study

MODEL = "someone/model"
LINES = {
    "run": f"run DATA --encoder {MODEL} --budget 2steps --out OUT",
    "pretrain": f"pretrain DATA --init {MODEL} --method simclr --budget 1steps --out OUT",
    "embed": f"embed DATA --encoder {MODEL} --out OUT.npz",
    "evaluate": f"evaluate DATA --encoder pixels --encoder {MODEL} --protocol knn",
    "compare": f"compare DATA --encoder pixels --encoder {MODEL} --permutations 0",
    "sensitivity": f"sensitivity DATA --encoder pixels --encoder {MODEL} --edit spots",
    "curate": "curate DATA --size 6 --out OUT.csv",
    "study": "study STUDY --out OUT",
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        file = self.server.folder / self.path.rpartition("/")[2]
        content = file.read_bytes() if file.is_file() else b""
        self.send_response(200 if content else 404)
        if not content:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        is_cut = self.server.hangs_up and self.path.endswith(".safetensors")
        self.wfile.write(content[: len(content) // 2] if is_cut else content)

    def log_message(self, *_):
        pass


def only_loopback(host, *given, look_up=socket.getaddrinfo, **named):
    if host != "127.0.0.1":
        pytest.fail(f"{host} was about to be contacted.")
    return look_up(host, *given, **named)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_released(folder := tmp_path_factory.mktemp("model"), "dinov2")
    return folder


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.hangs_up = model, True
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None), raising=False)
        monkeypatch.setattr("fewsight.curation.features.DEFAULT", MODEL)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def words(name, home, tmp_path):
    study = write_study(tmp_path, f'seeds = [0]\nencoder = "{MODEL}"')
    write_class_folders(tmp_path / "images", per_class=5, side=16)
    places = {"DATA": home / "images", "OUT": tmp_path / "out", "STUDY": study}
    return [
        "".join((str(places.get(stem, stem)), dot, suffix))
        for stem, dot, suffix in (word.partition(".") for word in f"{LINES[name]} --json".split())
    ]


@pytest.mark.parametrize("name", LINES)
@pytest.mark.first_case
def test_a_dropped_download_stops_the_command_and_the_same_one_gets_the_model(words, hub, cli, tmp_path):
    stopped = cli(*words)
    assert stopped.code == 2 and f"The download of '{MODEL}' broke off. Repeat the command" in stopped.err
    hub.hangs_up = False
    again = cli(*words)
    assert "left out" not in again.err and "failed" not in again.json.get("summary", "")
    if words[0] == "pretrain":
        assert NetworkEncoder.load(tmp_path / "out", "cpu").pretrained_sources == (MODEL,)
    elif words[0] == "study":
        assert [(cell["method"], cell["status"]) for cell in again.json["cells"]] == [
            (f"frozen {MODEL}", "done")
        ]
    else:
        assert MODEL in json.dumps(again.json | {"command": ""})


@pytest.mark.parametrize("name", ["run"])
def test_a_download_to_a_full_disk_leaves_no_model_out(words, hub, cli, tmp_path):
    with disk(tmp_path / "hub", refusing(errno.ENOSPC), 0):
        stopped = cli(*words)
    assert stopped.code == 2 and "No space left" in stopped.err and "HF_HOME" in stopped.err


def test_half_a_data_set_is_never_scored(tmp_path, monkeypatch, cli):
    def fetch(root, **_):
        write_class_folders(Path(root, "eurosat/2750"), per_class=12 if attempts else 5)
        attempts.append(root)
        if len(attempts) == 1:
            raise ConnectionError("reset")

    attempts = []
    monkeypatch.setattr(datasets, "EuroSAT", fetch)
    command = ("evaluate", tmp_path, "--suite", "remote-sensing", "--download", "--encoder", "pixels")
    assert "could not be downloaded" in cli(*command).err and not list(tmp_path.rglob("*.png"))
    assert cli(*command).code == 0 and len(list(tmp_path.glob("eurosat/2750/*/*.png"))) == 36


def test_a_download_is_announced_once_with_its_size(hub, class_folders, tmp_path, cli):
    hub.hangs_up = False
    first, second = (
        cli("embed", class_folders, "--encoder", MODEL, "--out", tmp_path / f"{name}.npz") for name in "ab"
    )
    assert f"Downloading {MODEL} from Hugging Face: 0 MB" in first.err
    assert second.code == 0 and "Downloading" not in second.err

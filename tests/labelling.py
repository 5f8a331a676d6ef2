"""A labelling server on this machine, and a user who asks it what the page asks."""

import csv
import http.client
import json
import queue
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

import fewsight
from tests.pictures import TINTS, photograph, with_noise

KINDS = ("miner", "rust", "phoma")
TABLE = "fewsight-labels.csv"
HISTORY = "fewsight-labels.history.jsonl"
_PATIENCE = 60


def write_pool(folder, count=60, name="{number:03}.png"):
    """Unlabelled photographs in three tints. :func:`kind_of` tells which from the last number in a name."""
    rng = np.random.default_rng(0)
    for number in range(count):
        path = folder / name.format(number=number)
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = 50 + photograph(rng, 32) / 2 + TINTS[KINDS[number % 3]]
        Image.fromarray(with_noise(rng, pixels, 2)).save(path)
    return folder


def kind_of(path):
    return KINDS[int(re.findall(r"\d+", str(path))[-1]) % 3]


def saved_rows(folder):
    """The rows of the table by their paths, as any CSV reader sees them."""
    with (folder / TABLE).open(newline="", encoding="utf-8-sig") as file:
        return {row["path"]: row for row in csv.DictReader(file)}


def saved_labels(folder):
    return {path: row["label"] for path, row in saved_rows(folder).items() if row["label"]}


class Refusal(Exception):
    pass


class User:
    def __init__(self, address):
        self.address = address
        self.result = None
        self._url = urlsplit(address)

    def request(self, path, body=None, **headers):
        """Return the status, the headers and the body. A path from the root goes without the token."""
        connection = http.client.HTTPConnection(self._url.hostname, self._url.port, timeout=_PATIENCE)
        try:
            path = path if path.startswith("/") else self._url.path + path
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.headers, response.read()
        finally:
            connection.close()

    def ask(self, action, **body):
        status, _, content = self.request(f"api/{action}", json.dumps(body))
        if status not in (200, 503):
            raise Refusal(json.loads(content)["error"])
        return json.loads(content)

    def wait_for(self, is_ready):
        deadline = time.monotonic() + _PATIENCE
        while "images" not in (status := self.ask("status")) or not is_ready(status):
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def wait_for_the_model(self):
        self.wait_for(lambda status: status["embedded"] == status["images"])

    def classes(self):
        return {each["name"]: each["count"] for each in self.ask("status")["classes"]}

    def save(self, cards, classes_of, **options):
        """Give each card what ``classes_of`` says of its path: a class, a list of them, or ``None``."""
        given = [classes_of(card["path"]) for card in cards]
        given = [[each] if isinstance(each, str) else each for each in given]
        known = self.classes()
        for name in dict.fromkeys(name for each in given for name in each or () if name not in known):
            self.ask("add-class", name=name)
        answers = [[card["row"], each, card["label"]] for card, each in zip(cards, given, strict=True)]
        return self.ask("save", answers=answers, **options)

    def answer(self, classes_of=kind_of, **wish):
        """Label a whole screen, and return it."""
        screen = self.ask("screen", **wish)
        self.save(screen["cards"], classes_of)
        return screen


@contextmanager
def labelling(data, waits=True, **options):
    """Serve ``data`` in a thread. Afterwards the user has the command's ``result``."""
    events = queue.Queue()

    def serve():
        try:
            events.put(fewsight.label(data, browser=events.put, **{"encoder": "pixels"} | options))
        except Exception as error:
            events.put(error)

    def next_event():
        if isinstance(event := events.get(timeout=_PATIENCE), Exception):
            raise event
        return event

    threading.Thread(target=serve, daemon=True).start()
    user = User(next_event())
    try:
        if waits:
            user.wait_for_the_model()
        yield user
    finally:
        with suppress(ConnectionError):
            user.wait_for(bool)
            user.ask("finish")
        user.result = next_event()


@contextmanager
def labelling_process(data, *options):
    """Serve ``data`` by the command. Yield the process, which is killed afterwards, and its user."""
    command = [
        sys.executable,
        "-m",
        "fewsight",
        "label",
        data,
        "--no-browser",
        "--encoder",
        "pixels",
        *options,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            user = User(
                next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            )
            user.wait_for_the_model()
            yield process, user
        finally:
            process.kill()

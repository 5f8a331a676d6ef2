"""Embeds the images behind the page, with whatever time the page and the browser leave."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context

import numpy as np

from fewsight.core.memory import return_freed_memory
from fewsight.core.messages import once_of_each_kind, say, without_progress
from fewsight.curation.labelling.space import growing_spaces
from fewsight.encoders.base import Encoder
from fewsight.workflows.label.session import LabelSession

_NICENESS = 10


def embed_until_finished(session: LabelSession, encoder: Encoder, finished: threading.Event) -> None:
    """Embed the session's images, and return once the user has ``finished``."""
    with ThreadPoolExecutor(1, initializer=_give_way) as worker:
        embedding = worker.submit(copy_context().run, _embed, session, encoder, finished)
        try:
            # On Windows, a wait without an end would not notice Ctrl-C.
            while not finished.wait(0.2):
                if embedding.done():
                    embedding.result()
        finally:
            finished.set()


def _give_way() -> None:
    # Only Linux has a priority for each thread. Those that PyTorch starts from this one inherit it.
    if sys.platform == "linux":
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)


def _embed(session: LabelSession, encoder: Encoder, finished: threading.Event) -> None:
    """Hand the session a better space whenever there is one."""
    notices_given: set[str] = set()

    def features_of(rows: np.ndarray) -> np.ndarray:
        with once_of_each_kind(notices_given), without_progress():
            return encoder.features(session.images.subset(rows))

    say(f"Embedding with {encoder.name}. The page can be used meanwhile.")
    for space, count in growing_spaces(features_of, encoder.blocks, session.pool, session.screens().roles):
        session.space = space
        session.embedded = count
        return_freed_memory()
        if finished.is_set():
            return
    say("Every image is embedded.")

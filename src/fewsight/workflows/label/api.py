"""``label`` serves the page, and embeds the images while the user works."""

import threading
import webbrowser
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from fewsight.core.command_line import command_line
from fewsight.core.errors import FewsightError
from fewsight.core.extras import require_extra
from fewsight.core.messages import (
    collect_notices,
    say,
    waiting_for_the_user,
)
from fewsight.curation.features import labelling_encoder
from fewsight.curation.labelling.pool import LabellingPool
from fewsight.data.bands import parse_bands
from fewsight.data.structure import GroupColumns, Order, Structure, Titles
from fewsight.encoders.precision import checked_precision
from fewsight.encoders.preprocessing import checked_fit
from fewsight.workflows.label.embedding import embed_until_finished
from fewsight.workflows.label.opening import open_for_labelling, refuse_other_task, rows_to_label
from fewsight.workflows.label.pictures import Pictures
from fewsight.workflows.label.result import LabelResult
from fewsight.workflows.label.session import LabelSession

_SECONDS_FOR_QUICK_ERRORS = 2.0
"""The browser waits so long, so that a mistyped path opens none."""


def label(
    data: str | Path,
    *,
    port: int = 0,
    browser: bool | Callable[[str], object] = True,
    encoder: str | Path | None = None,
    task: str | None = None,
    column: Titles = None,
    order: Order = None,
    group: GroupColumns = None,
    group_pattern: str | None = None,
    batch: str | None = None,
    channel_pattern: str | None = None,
    z: str | None = None,
    bands: str | Sequence[int] | None = None,
    fit: str | None = None,
    encoding: str | None = None,
    precision: str | None = None,
    device: str = "auto",
) -> LabelResult:
    """Serve a page for labelling and correcting ``data``, until the user finishes there or presses Ctrl-C.

    Args:
        data: A folder of images, or a table of them. The labels go to ``fewsight-labels.csv`` in that folder.
        port: By default any that is free.
        browser: Whether to open the page, or a function that is given its address in another thread.
        encoder: By default DINOv2-small and ResNet-18 together.
        precision: As in :func:`curate`.
    """
    require_extra("label", "The labelling page")
    from fewsight.workflows.label.server import PageServer

    if not isinstance(data, str | Path):
        raise FewsightError("Labels are saved by the paths of image files. Give DATA as a folder or a table.")
    structure = Structure.of(group, group_pattern, batch, channel_pattern, z, task, column, order)
    refuse_other_task(structure.task)
    chosen_bands = parse_bands(bands)
    checked_fit(fit)
    checked_precision(precision or "fp32")
    # The table knows its task and grades, which the page may yet change.
    flags = {name: value for name, value in structure.as_flags().items() if name not in ("task", "order")}
    flags |= {"bands": chosen_bands and ",".join(map(str, chosen_bands)), "encoding": encoding}
    next_command = command_line("run", data, flags | {"out": "model"})

    server = PageServer(port)
    is_readable = threading.Event()
    has_ended = threading.Event()

    def announce() -> None:
        is_readable.wait(_SECONDS_FOR_QUICK_ERRORS)
        if has_ended.is_set():
            return
        say(f"The page is at {server.address}\nPress Finish there, or Ctrl-C here, to stop.")
        if callable(browser):
            browser(server.address)
        elif browser:
            webbrowser.open(server.address_for_one_visit)

    loaded = None
    with collect_notices() as notices, server.serving():
        threading.Thread(target=announce, daemon=True).start()
        try:
            images, labels = open_for_labelling(data, structure, encoding)
            rows = rows_to_label(images)
            pictures = Pictures(images, chosen_bands)
            session = LabelSession(images, labels, LabellingPool.of(images, rows), pictures, next_command)
            server.session = session
        except BaseException:
            has_ended.set()
            raise
        finally:
            is_readable.set()
        with suppress(KeyboardInterrupt), waiting_for_the_user():
            loaded = labelling_encoder(images.subset(rows), encoder, chosen_bands, 0, device, fit, precision)
            embed_until_finished(session, loaded, server.finished)
    return session.result(None if loaded is None else loaded.name, notices)

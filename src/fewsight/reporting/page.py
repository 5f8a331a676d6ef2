"""One self-contained HTML page: no script, no request, and users' text escaped."""

import base64
import io
import math
import threading
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import Locator, LogLocator, MaxNLocator
from PIL import Image

import fewsight
from fewsight.core.messages import repeat_notice
from fewsight.core.outputs import write_bytes, write_text
from fewsight.core.threads import ignoring_warnings
from fewsight.reporting import tables
from fewsight.reporting.old_verdicts import old_verdict_notices
from fewsight.reporting.privacy import with_relative_paths, without_paths

ACCENT = "#0b6bcb"
MUTED = "#7a8591"
PANEL_WIDTH = 4.6
"""In inches. The text of a figure much wider is too small to read on a phone."""
WIDEST = 5.2
SMALL_PANEL = 2.4
# All threads share the parser that Matplotlib labels a log axis with.
_DRAWING = threading.Lock()
# Journals refuse the Type 3 fonts that Matplotlib embeds by default.
_FOR_PUBLISHERS: dict[Any, Any] = {"pdf.fonttype": 42}


def write_report(
    folder: Path,
    template: str,
    shareable: bool,
    made_in: Path | None = None,
    is_scored_again: bool = False,
    **context: Any,
) -> Path:
    """Write an output folder's page. A ``shareable`` one has its own file, which no later run redraws.

    ``made_in`` is where the folder lay at first, so that moving it does not change how paths are shown. The
    verdict in a folder of release 0.1.0 gets a note, unless it ``is_scored_again``.
    """
    context["old_verdict"] = [] if is_scored_again else old_verdict_notices(folder)
    for notice in context["old_verdict"]:
        repeat_notice(notice)
    path = folder / ("report-no-images.html" if shareable else "report.html")
    base = (made_in if made_in and made_in.is_absolute() else folder.absolute()).parent
    return _write(path, template, base, context | {"shareable": shareable, "has_shareable_form": True})


def write_page(path: Path, template: str, **context: Any) -> Path:
    """Write a page that stands alone, such as a contact sheet."""
    base = path.absolute().parent
    return _write(path, template, base, context | {"shareable": False, "has_shareable_form": False})


def _write(path: Path, template: str, base: Path, context: dict[str, Any]) -> Path:
    """Render ``template``, which extends ``reporting/base.html``. Paths are shown from ``base``."""

    def shown(value: Any) -> Any:
        # What has __html__ is the output of a macro, which has been through here already.
        if not isinstance(value, str) or hasattr(value, "__html__") or value.startswith("data:image/"):
            return value
        return without_paths(value) if context["shareable"] else with_relative_paths(value, base)

    environment = Environment(
        loader=PackageLoader("fewsight", package_path=""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=shown,
    )
    environment.filters["percent"] = tables.percent
    environment.globals |= {
        "picture_uri": picture_uri,
        "score_table": tables.score_table,
        "difference_table": tables.difference_table,
        "shareable": context["shareable"],
    }
    write_text(path, environment.get_template(template).render(version=fewsight.__version__, **context))
    return path


def new_panels(count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """Make a figure with panels of ``width`` × ``height`` inches, without pyplot's global state."""
    across = 2 if count == 4 else max(1, min(3, count))
    down = max(1, math.ceil(count / across))
    figure = Figure(figsize=(width * across, height * down), layout="constrained")
    panels = [figure.add_subplot(down, across, place + 1) for place in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8.5)
        axes.xaxis.label.set_fontsize(9)
        axes.yaxis.label.set_fontsize(9)
    return figure, panels


def new_figure(width: float = PANEL_WIDTH, height: float = 3.0) -> tuple[Figure, Axes]:
    """Make a figure with one panel."""
    figure, (axes,) = new_panels(1, width, height)
    return figure, axes


def log_ticks(decades: float) -> Locator:
    """Return ticks for a log axis that spans ``decades``, within which there may be no power of ten."""
    if decades <= 0.7:
        return MaxNLocator(4, steps=[1, 2, 5, 10])
    return LogLocator(subs=(1, 2, 5) if decades < 1.8 else (1,), numticks=7)


def plain(text: str, limit: int = 28) -> str:
    """Shorten a user's text for a figure, and keep it from being read as mathtext."""
    shown = "".join(char if char.isprintable() else "?" for char in with_relative_paths(text))
    # The limit counts ordinary letters; as many wide ones would push the axes out of the figure.
    wide = sum(char in "MW@" or unicodedata.east_asian_width(char) in "WF" for char in shown)
    limit = round(limit / (1 + 0.8 * wide / max(1, len(shown))))
    if len(shown) > limit:
        shown = f"{shown[: limit // 2]}…{shown[-(limit // 2 - 1) :]}"
    return shown.replace("$", r"\$")


def _uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _rendered(figure: Figure, kind: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    # A label in a script that the bundled font lacks is still right in the page's text.
    with _DRAWING, ignoring_warnings(message="Glyph .* missing"), rc_context(_FOR_PUBLISHERS):
        figure.savefig(buffer, format=kind, **options)
    return buffer.getvalue()


def figure_uri(figure: Figure) -> str:
    """Return a figure as the source of an ``img``."""
    return _uri("png", _rendered(figure, "png", dpi=130))


def save_figure(figure: Figure, stem: Path) -> None:
    """Save a figure as SVG, PDF and PNG."""
    for kind in ("svg", "pdf", "png"):
        write_bytes(stem.with_name(f"{stem.name}.{kind}"), _rendered(figure, kind, dpi=160), durable=False)


def picture_uri(pixels: np.ndarray) -> str:
    """Return [H, W, 3] uint8 pixels as the source of an ``img``."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format="JPEG", quality=90, subsampling=0)
    return _uri("jpeg", buffer.getvalue())

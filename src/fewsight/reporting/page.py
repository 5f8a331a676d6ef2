"""One self-contained HTML page: no script, no request, and users' text escaped."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

import fewsight
from fewsight.core.files import write_bytes, write_text
from fewsight.reporting import tables

ACCENT, MUTED = "#0b6bcb", "#7a8591"


def write_page(path: Path, template: str, **context: Any) -> Path:
    """Render ``templates/<template>``, which extends ``base.html``."""
    environment = Environment(
        loader=PackageLoader("fewsight.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": tables.percent, "points": tables.points, "p_value": tables.p_value}
    environment.globals |= {
        "score_table": tables.score_table,
        "difference_table": tables.difference_table,
        "candidate_table": tables.candidate_table,
    }
    write_text(path, environment.get_template(template).render(version=fewsight.__version__, **context))
    return path


def new_figure(width: float = 6.4, height: float = 3.4) -> tuple[Figure, Axes]:
    """A figure in the reports' style, without pyplot's global state."""
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plain(text: str, limit: int = 28) -> str:
    """Users' text for a figure: shortened, and never read as mathtext."""
    shown = "".join(char if char.isprintable() else "?" for char in text)
    if len(shown) > limit:
        shown = f"{shown[: limit // 2]}…{shown[-(limit // 2 - 1) :]}"
    return shown.replace("$", r"\$")


def _uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _rendered(figure: Figure, kind: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # A label in a script that the bundled font lacks is still right in the page's text.
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        figure.savefig(buffer, format=kind, **options)
    return buffer.getvalue()


def figure_uri(figure: Figure) -> str:
    return _uri("png", _rendered(figure, "png", dpi=130))


def save_figure(figure: Figure, stem: Path) -> None:
    """As SVG, PDF and PNG."""
    for kind in ("svg", "pdf", "png"):
        write_bytes(stem.with_name(f"{stem.name}.{kind}"), _rendered(figure, kind, dpi=160), durable=False)


def picture_uri(pixels: np.ndarray) -> str:
    """[H, W, 3] uint8 as the source of an ``img``."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format="JPEG", quality=90, subsampling=0)
    return _uri("jpeg", buffer.getvalue())

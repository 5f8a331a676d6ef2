"""``similar``: the nearest images, as a table and a page."""

from collections.abc import Sequence
from pathlib import Path

from fewsight.core.csv_text import write_csv
from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices
from fewsight.core.numbers import parse_whole
from fewsight.core.run_folder import claim_files
from fewsight.data.bands import parse_bands
from fewsight.data.layouts.shard_files import exists_or_is_in_a_shard
from fewsight.data.loading import Data
from fewsight.workflows.similar.gallery import USUAL_TOP, Gallery
from fewsight.workflows.similar.result import Match, SimilarResult

_TABLES = (".csv", ".xlsx")


def similar(
    query: Data,
    gallery: Data,
    encoder: str | Path | None = None,
    *,
    top: int = USUAL_TOP,
    out: str | Path | None = None,
    bands: str | Sequence[int] | None = None,
    fit: str | None = None,
    encoding: str | None = None,
    precision: str | None = None,
    seed: int = 0,
    device: str = "auto",
) -> SimilarResult:
    """Return the images of ``gallery`` whose features have the highest cosine to each of ``query``.

    Args:
        query: One image, or any DATA.
        encoder: By default DINOv2-small, as in :func:`curate`.
        top: How many matches to give for each query.
        out: A ``.csv`` or ``.xlsx`` file to write. A page of the same name is written beside it.
        precision: As in :func:`curate`.
    """
    parse_whole("top", top)
    table, page = (None, None) if out is None else _outputs(Path(out).expanduser())
    if isinstance(query, str | Path) and not exists_or_is_in_a_shard(Path(query).expanduser()):
        # The gallery may take an hour to embed.
        raise FewsightError(f"'{query}' does not exist. Name an image, or a folder or table of images.")
    with collect_notices() as notices, claim_files("similar", table, page):
        loaded = Gallery.load(
            gallery,
            encoder,
            bands=bands,
            fit=fit,
            encoding=encoding,
            precision=precision,
            seed=seed,
            device=device,
        )
        queries = loaded.read(query, encoding)
        nearest = loaded.nearest(queries, top)
        result = loaded.result(queries, nearest).model_copy(update={"out": table, "report": page})
        result = result.model_copy(update={"notices": list(notices)})
        if table is not None and page is not None:
            # The page needs Matplotlib, which is slow to import.
            from fewsight.workflows.similar.report import draw

            write_csv(table, list(Match.model_fields), (list(row.values()) for row in result.matches))
            draw(page, result, loaded.images, queries, nearest.rows, parse_bands(bands))
    return result


def _outputs(out: Path) -> tuple[Path, Path]:
    suffix = out.suffix.lower()
    if suffix not in (*_TABLES, ".html") or out.is_dir():
        raise FewsightError(
            f"The matches are written as .csv or .xlsx, with a page beside that, and {out} is neither. Try "
            "--out similar.csv."
        )
    return (out.with_suffix(".csv"), out) if suffix == ".html" else (out, out.with_suffix(".html"))

"""The README that goes with an exported model."""

from collections.abc import Sequence

from fewsight.core.results import Record
from fewsight.reporting.privacy import for_sharing
from fewsight.reporting.table_files import markdown_table, markdown_text
from fewsight.reporting.tables import score_table
from fewsight.workflows.pretrain.result import TrainingResult


class _Described(Record):
    result: TrainingResult
    outside_weights: list[str]


def model_card(
    result: TrainingResult, library: str, size: int, bands: int, outside: Sequence[str], difference: float
) -> str:
    """Describe the model for others. The card holds counts, and no file name, path, group or pixel."""
    card = for_sharing(_Described(result=result, outside_weights=list(outside)))
    result = card.result
    sources = markdown_text(", ".join(card.outside_weights))
    origin = (
        f"It derives from {sources}, whose licence and biases carry over."
        if outside
        else "No outside weights were used."
    )
    sections = [
        f"---\nlibrary_name: {library}\npipeline_tag: image-feature-extraction\ntags:\n- fewsight\n---",
        "# Image encoder",
        f"{markdown_text(result.chosen)} It has {result.parameters:,} parameters and gives {result.width} "
        f"features an image. {origin}",
        "## Use",
        "`load.py` defines `embed(images)`, and needs nothing of fewsight. On export its features were "
        f"within {difference:.0e} of fewsight's.",
        "```python\nfrom PIL import Image\nfrom load import embed\n\n"
        'features = embed([Image.open("picture.jpg")])\n```',
        f"Each image, with {bands} bands, is stretched whole to {size} × {size} pixels (bicubic). Each "
        f"band's `low` to `high` in `preprocessing.json` is mapped to 0 to 1, then standardised with "
        f"its `mean` and `std`. Eight-bit values count in 255ths and 16-bit values in 65535ths.",
        "## Scores",
        markdown_text(result.summary),
        *([markdown_table(score_table(result.results)).rstrip()] if result.results else []),
        "## Limits",
        "The scores hold for images like those tested. Other cameras, scenes or classes need a new test.",
        *(f"- {markdown_text(notice)}" for notice in result.notices),
    ]
    return "\n\n".join(sections) + "\n"

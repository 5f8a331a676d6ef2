"""A table as Markdown and as LaTeX, in which users' text stays text."""

import re

from fewsight.reporting.tables import TextTable

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
}


def markdown_text(text: str) -> str:
    """Escape everything in a user's text that Markdown or HTML would act on."""
    return re.sub(r"([\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def markdown_table(table: TextTable) -> str:
    """Return a table in GitHub's Markdown."""
    lines = [
        map(markdown_text, table.header),
        ["---"] * len(table.header),
        *(map(markdown_text, row) for row in table.rows),
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _latex_text(text: str) -> str:
    return re.sub(
        r"[\\~^<>|\[&%$#_{}]", lambda mark: _LATEX.get(mark[0], f"\\{mark[0]}"), " ".join(text.split())
    )


def latex_table(table: TextTable) -> str:
    """Return a table in LaTeX, for the package booktabs."""

    def line(cells: list[str]) -> str:
        return " & ".join(map(_latex_text, cells)) + r" \\"

    alignment = "l" + "r" * (len(table.header) - 1)
    lines = [
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        line(table.header),
        r"\midrule",
        *map(line, table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"

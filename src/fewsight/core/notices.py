"""A notice: what a command skipped, adjusted or doubts."""

from collections.abc import Iterable, Mapping
from typing import Any

_EXAMPLES_SHOWN = 3
_UNKNOWN_KIND = "other notes"


class Notice(str):
    """The sentence that the user reads, with a record of what it is about.

    The sentence and the examples may name the user's files. The kind and the count never do, so they are all
    that a model card or a shared page prints.
    """

    kind: str = _UNKNOWN_KIND
    count_of_cases: int | None = None
    examples: tuple[str, ...] = ()

    @classmethod
    def of(cls, text: str, kind: str, count: int | None = None, examples: Iterable[object] = ()) -> "Notice":
        """Make a notice whose sentence is ``text``, followed by the first few ``examples``."""
        cases = [str(example) for example in examples]
        shown = cases[:_EXAMPLES_SHOWN]
        if shown:
            separator = "; " if any("," in case for case in shown) else ", "
            rest = f" and {len(cases) - len(shown):,} more" if len(cases) > len(shown) else ""
            text = f"{text.rstrip('.:')}: {separator.join(shown)}{rest}."
        if count is None and cases:
            count = len(cases)
        return cls.from_record(text, {"kind": kind, "count": count, "examples": shown})

    @classmethod
    def from_record(cls, text: str, record: Mapping[str, Any]) -> "Notice":
        """Rebuild a stored notice from its sentence and its :meth:`record`."""
        notice = cls(text)
        notice.kind = str(record["kind"])
        notice.count_of_cases = None if record["count"] is None else int(record["count"])
        notice.examples = tuple(record["examples"])
        return notice

    def record(self) -> dict[str, Any]:
        """Give the kind, count and examples, as JSON holds them."""
        return {"kind": self.kind, "count": self.count_of_cases, "examples": list(self.examples)}


def as_notice(text: str) -> Notice:
    """Take a bare sentence, such as one that 0.1.0 stored, as a notice of no known kind."""
    return text if isinstance(text, Notice) else Notice(text)


def shareable_lines(notices: Iterable[str]) -> list[str]:
    """Give one line for each kind of notice, with its counts and nothing of the user's."""
    counts: dict[str, list[str]] = {}
    for notice in map(as_notice, notices):
        of_kind = counts.setdefault(notice.kind, [])
        if notice.count_of_cases is not None:
            of_kind.append(f"{notice.count_of_cases:,}")
    lines = []
    for kind, of_kind in counts.items():
        # A word such as kNN keeps its own capitals.
        title = kind[:1].upper() + kind[1:] if kind[:2].islower() else kind
        if kind == _UNKNOWN_KIND:
            lines.append("There are further notes in the full report, which may name files.")
        else:
            lines.append(f"{title}: {' and '.join(of_kind)}." if of_kind else f"{title}.")
    return lines

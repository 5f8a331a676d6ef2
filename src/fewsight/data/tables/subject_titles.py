"""The titles of columns that identify a subject: a patient, a specimen, a scene."""

import re
from typing import NamedTuple

from fewsight.data.names import words_of

_PEOPLE = ("patient", "subject", "participant", "donor", "volunteer", "subj")
_THINGS = ("specimen", "scene", "slide", "group")
_PEOPLE_IF_NUMBERED = ("person", "individual", "pat", "pt")
_THINGS_IF_NUMBERED = ("lesion", "case", "animal", "mouse", "rat", "plant", "biopsy", "embryo", "wsi")
"""Alone, such a word may as well head a column of kinds, as ``animal`` does that of cat and dog."""
_PERHAPS = ("sample", "study", "series", "exam", "video", "clip", "sequence", "burst", "family", "tree")
"""Even with ``id``, these may name a whole source or a category."""
_PERHAPS_ALONE = ("individual", "case", "animal", "mouse", "rat", "sample", "video", "clip", "wsi", "burst")
_NOUNS = (*_PEOPLE, *_PEOPLE_IF_NUMBERED, *_THINGS_IF_NUMBERED, *_THINGS, *_PERHAPS)
"""Best first. ``group`` comes late, because beside ``patient`` it may be the arm of a study."""
_ABBREVIATIONS = {"pid": "patientid", "mrn": "patientid"}

_NUMBERING = "id|no|nr|number|num|code|ref|uid|uuid|instanceuid|identifier|key|hash|barcode|idx|index"
_QUALIFIER = "anon|anonymous|anonymi[sz]ed|pseudo|unique|original|study|of"
_TITLE = re.compile(
    rf"(?:{_QUALIFIER})*(?P<before>{_NUMBERING})?(?:of)?(?P<noun>{'|'.join(_NOUNS)})s?"
    rf"(?P<after>(?:{_NUMBERING}|name|initial)s?)?(?:{_QUALIFIER})*"
)


class SubjectTitle(NamedTuple):
    kind: str
    """The same for titles that mean the same, such as ``Patient ID`` and ``participant``."""
    rank: int
    """Lower for a title that more surely means a subject."""
    is_sure: bool
    """If not, the column counts only where its values look like ids."""


def subject_titled(title: str) -> SubjectTitle | None:
    key = "".join(words_of(title))
    found = _TITLE.fullmatch(_ABBREVIATIONS.get(key, key))
    if not found:
        return None
    noun = found["noun"]
    is_numbered = bool(found["before"] or found["after"]) or title.rstrip().endswith("#")
    if noun in (*_PEOPLE, *_THINGS):
        is_sure = True
    elif is_numbered:
        is_sure = noun not in _PERHAPS and (noun, found["after"]) != ("animal", "name")
    elif noun in _PERHAPS_ALONE:
        is_sure = False
    else:
        return None
    kind = "person" if noun in (*_PEOPLE, *_PEOPLE_IF_NUMBERED) else noun
    return SubjectTitle(kind, _NOUNS.index(noun), is_sure)

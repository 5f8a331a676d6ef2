"""Which names a class may have, so that every command reads it back as that same class."""

import unicodedata
from collections.abc import Sequence

from fewsight.core.errors import FewsightError
from fewsight.core.messages import once_of_each_kind
from fewsight.data.limits import MOST_LABELS
from fewsight.data.names import unify_labels
from fewsight.data.tables.listed_labels import set_of_cell
from fewsight.data.tables.sheets import trimmed
from fewsight.targets.label_sets import EMPTY, SEPARATOR

LONGEST_NAME = 100


def checked_class_name(typed: str, others: Sequence[str], are_sets: bool) -> str:
    """Return a name as it is stored, or say why it cannot stand beside the ``others``."""
    name = " ".join(unicodedata.normalize("NFC", trimmed(typed)).split())
    has_controls = any(unicodedata.category(character) in ("Cc", "Cs") for character in name)
    if not 0 < len(name) <= LONGEST_NAME or has_controls:
        raise FewsightError(f"A class's name has 1 to {LONGEST_NAME} characters, and no control characters.")
    if len(others) >= MOST_LABELS:
        raise FewsightError(f"The page takes at most {MOST_LABELS:,} classes. Merge some first.")
    with once_of_each_kind({"labels taken as missing", "spellings joined"}):
        (alone, _) = unify_labels([name, "a class"])
        *spellings, own = unify_labels([*others, name])
    if alone is None or name == EMPTY:
        raise FewsightError(f"In a table, '{name}' means that there is no label. Choose another name.")
    if SEPARATOR in name or (are_sets and set_of_cell(name, SEPARATOR) != name):
        raise FewsightError(
            f"In a table, '{name}' would be read as several labels, none, or an unsure one. Choose a name "
            "without semicolons, or brackets or question marks at its ends."
        )
    if own in spellings:
        raise FewsightError(f"'{name}' is the class '{others[spellings.index(own)]}', which exists already.")
    return name

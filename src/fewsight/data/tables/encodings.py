"""A text file's bytes as text."""

import codecs
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from unicodedata import normalize

from fewsight.core.files import MARKED_ENCODINGS

_LEGACY = (
    *("cp1252", "mac_roman", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp932", "gb18030", "cp949", "big5", "cp850"),
)
_WESTERN = set("àáâãäåæçèéêëìíîïñòóôõöøùúûüßœÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜŒµ°±²³×€£§–—‘’“”«»…\xa0")


def decode_text(content: bytes, file_names: Callable[[], Iterable[str]]) -> tuple[str, str | None]:
    """The text, and the encoding's name if it had to be guessed. Names on disk help the guess."""
    for mark, encoding in MARKED_ENCODINGS.items():
        if content.startswith(mark):
            return content.decode(encoding, "replace"), None
    for encoding, high_bytes in (("utf-16-le", content[1:200:2]), ("utf-16-be", content[:200:2])):
        if 2 * high_bytes.count(0) > len(high_bytes) > 0:
            return content.decode(encoding, "replace"), None
    with suppress(UnicodeDecodeError):
        return content.decode("utf-8-sig"), None
    content = content.removeprefix(codecs.BOM_UTF8)
    encoding = _guess(
        b"\n".join([line for line in content.splitlines() if not line.isascii()][:2000]), file_names
    )
    return content.decode(encoding, "replace"), encoding


def _guess(sample: bytes, file_names: Callable[[], Iterable[str]]) -> str:
    readings = {}
    for encoding in _LEGACY:
        with suppress(UnicodeDecodeError):
            readings[encoding] = sample.decode(encoding)
    on_disk = {word for name in file_names() for word in _foreign_words(normalize("NFC", name))}
    matches = {encoding: len(on_disk & _foreign_words(text)) for encoding, text in readings.items()}
    plausible = [encoding for encoding in readings if matches[encoding] == max(matches.values())]
    # Statistical detectors misjudge a few accents among ASCII, which is by far the commonest case.
    for encoding in ("cp1252", "mac_roman"):
        if encoding in plausible and _looks_western(readings[encoding]):
            return encoding
    from charset_normalizer import from_bytes

    best = from_bytes(sample, cp_isolation=plausible).best()
    return best.encoding if best else plausible[0]


def _foreign_words(text: str) -> set[str]:
    return {word for word in re.findall(r"[^\W\d_]+", text.lower()) if not word.isascii()}


def _looks_western(text: str) -> bool:
    runs = re.findall(r"[^\0-\x7f]+", text)
    return all(len(run) <= 2 and set(run) <= _WESTERN for run in runs) and not re.search("[a-z][À-Ü]", text)

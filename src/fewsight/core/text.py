"""Decoding the user's text: tables, recipes and the names in a zip."""

import re
from typing import NamedTuple

from fewsight.core.errors import FewsightError
from fewsight.core.messages import examples

# Plain ASCII such as a+b-c is also valid in these two, and means something else there.
_NEVER_GUESSED = ("utf-7", "hz")
_WORD_BEYOND_ASCII = re.compile(r"\w{0,20}[^\0-\x7f]+\w{0,20}")


class DecodedText(NamedTuple):
    """Text, with the encoding in which it was read."""

    text: str
    encoding: str

    def reading(self) -> str | None:
        """Say how the text was read, with words to check. Return ``None`` for UTF-8 and plain ASCII."""
        if self.text.isascii() or self.encoding.lower().replace("-", "").startswith("utf8"):
            return None
        lines = [line for line in self.text.split("\n") if not line.isascii()]
        words = [word[:40] for line in lines[:100] for word in _WORD_BEYOND_ASCII.findall(line[:1000])]
        return f"read as {self.encoding}, giving words like {examples(list(dict.fromkeys(words))[:3])}"


def decode_text(content: bytes, encoding: str | None = None) -> DecodedText:
    """Decode bytes in the named encoding, or in the one that chardet detects.

    Raises:
        ValueError: The bytes are not text in that encoding, or in any.
    """
    import chardet

    # By default it looks at the start alone, and would miss an accent in the last row.
    name = (
        encoding
        or chardet.detect(content, max_bytes=len(content) + 1, exclude_encodings=_NEVER_GUESSED)["encoding"]
    )
    if name is None:
        raise ValueError("it does not look like text")
    try:
        return DecodedText(content.decode(name), name)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line:,} is not valid {name}") from None


def check_encoding(name: str | None) -> None:
    """Refuse an ``--encoding`` that Python does not know as a text encoding."""
    if name is None:
        return
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise FewsightError(
            f"Unknown --encoding '{name}'. Name a text encoding that Python knows, such as utf-8, cp1252 "
            "(Western), cp1251 (Cyrillic), cp932 (Japanese), gbk (Chinese) or cp949 (Korean)."
        ) from None

"""Counts as people type them, such as 800, 1.2M or 2B."""

import math

from fewsight.core.errors import FewsightError

MULTIPLIERS = {"k": 10**3, "M": 10**6, "B": 10**9, "G": 10**9}
"""The suffixes that are read, in either case. Of two that mean the same, the first is the one to write."""
MULTIPLIERS_BY_LOWER_CASE = {suffix.lower(): factor for suffix, factor in MULTIPLIERS.items()}


def parse_count(option: str, value: float | str) -> float:
    """Read the positive number that was given as ``--option``."""
    text = str(value).strip().lower()
    factor = MULTIPLIERS_BY_LOWER_CASE.get(text[-1:])
    try:
        # With an exponent, 4.1M is exactly 4,100,000, which the product 4.1 * 10**6 is not.
        number = float(f"{text[:-1]}e{round(math.log10(factor))}" if factor else text)
    except ValueError:
        number = math.nan
    if not 0 < number < 1e15:
        raise FewsightError(f"--{option} cannot be '{value}'. Write a positive number, like 800, 1.2M or 2B.")
    return number


def parse_whole(option: str, value: float | str) -> int:
    """Read the positive whole number that was given as ``--option``."""
    number = round(parse_count(option, value), 6)
    if number % 1:
        raise FewsightError(f"--{option} cannot be '{value}'. Write a whole number, like 800 or 1.2M.")
    return int(number)


def bytes_in_words(size: float) -> str:
    """Write a number of bytes as in ``740 GB`` and ``1.5 TB``."""
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if size < 999.5 or unit == "PB":
            break
        size /= 1000
    return f"{size:.2g} {unit}" if size < 10 else f"{size:,.0f} {unit}"

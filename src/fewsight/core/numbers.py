"""Counts as people type them."""

import math

from fewsight.core.errors import FewsightError

_SUFFIXES = {"k": "e3", "m": "e6", "b": "e9", "g": "e9"}


def parse_count(option: str, value: float | str) -> float:
    text = str(value).strip().lower()
    try:
        number = float(text[:-1] + _SUFFIXES[text[-1]] if text[-1:] in _SUFFIXES else text)
    except ValueError:
        number = math.nan
    if not 0 < number < 1e15:
        raise FewsightError(f"--{option} cannot be '{value}'. Write a positive number, like 800, 1.2M or 2B.")
    return number


def parse_whole(option: str, value: float | str) -> int:
    number = round(parse_count(option, value), 6)
    if number % 1:
        raise FewsightError(f"--{option} cannot be '{value}'. Write a whole number, like 800 or 1.2M.")
    return int(number)

"""The errors that users are meant to see."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class FewsightError(Exception):
    """Something the user can fix. The message names the cause and the fix; commands exit with 2."""


class MachineFault(FewsightError):
    """The disk or the network failed, and the same command can resume once that is fixed.

    Code that leaves out a failing encoder or task must let this through, or a passing fault would change
    the result.
    """


def unknown_name(kind: str, name: str, known: Iterable[str]) -> FewsightError:
    """Make the error for a mistyped name, which gives the nearest right one or else the choices."""
    choices = list(known)
    nearest = get_close_matches(name, choices, n=1)
    hint = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."
    return FewsightError(f"Unknown {kind} '{name}'. {hint}")


def check_known(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    """Refuse the first of ``names`` that is not ``known``."""
    for name in names:
        if name not in known:
            raise unknown_name(kind, name, known)

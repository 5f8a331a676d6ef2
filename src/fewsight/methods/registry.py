"""Lists the objectives by name. A new built-in one is a file and a line here."""

from typing import Any

from fewsight.core.errors import FewsightError
from fewsight.core.plugins import Registry
from fewsight.methods.aim import Aim
from fewsight.methods.barlow import Barlow
from fewsight.methods.base import Method
from fewsight.methods.beit import Beit
from fewsight.methods.byol import Byol
from fewsight.methods.dino import Dino
from fewsight.methods.distil import Distil
from fewsight.methods.ibot import Ibot
from fewsight.methods.joint import JointEmbedding
from fewsight.methods.mae import Mae
from fewsight.methods.self_training import SelfTraining
from fewsight.methods.semi_supervised import SemiSupervised
from fewsight.methods.sgc import Sgc
from fewsight.methods.simclr import Simclr
from fewsight.methods.supervised import Supervised
from fewsight.methods.xtra import Xtra

_ALL: list[type[Method[Any]]] = [
    Dino,
    Ibot,
    Simclr,
    Byol,
    Barlow,
    Mae,
    Beit,
    Aim,
    Xtra,
    Supervised,
    Distil,
    SemiSupervised,
    SelfTraining,
]
METHODS = Registry("method", {method.name: method for method in _ALL})


DEFAULT_METHOD = Dino.name
DEFAULT_METHOD_WITH_A_TEACHER = Distil.name


def method_names() -> list[str]:
    """Return everything that ``--method`` takes."""
    joint = [name for name, kind in METHODS.items() if issubclass(kind, JointEmbedding)]
    return [*METHODS, *(f"{name}+{Sgc.name}" for name in joint)]


def parse_method(name: str) -> tuple[type[Method[Any]], bool]:
    """Return the method that ``name`` stands for, and whether SGC is added to it."""
    base, plus, regulariser = name.strip().lower().partition("+")
    if base not in METHODS or (plus and regulariser != Sgc.name):
        raise METHODS.unknown(name, method_names())
    if plus and not issubclass(METHODS[base], JointEmbedding):
        choices = ", ".join(choice for choice in method_names() if "+" in choice)
        raise FewsightError(
            f"SGC compares two full views of an image, and {base} trains on one. Choose from: {choices}."
        )
    return METHODS[base], bool(plus)


def method_tables() -> set[str]:
    """Return the name of every recipe table that belongs to some method."""
    return {*METHODS, Sgc.name}


def foreign_tables(method: str) -> set[str]:
    """Return the names of the recipe tables that belong to other methods than this one."""
    return method_tables() - set(method.split("+"))

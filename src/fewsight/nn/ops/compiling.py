"""Applies ``torch.compile`` to the parts of a network that repeat, for the length of a training step.

Modules hold nothing compiled, so they copy, save and export as usual.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, wraps
from typing import Literal, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")
Compilation = Literal["off", "on", "graphs"]

# All blocks of all networks share one function, which is compiled for each shape and mode: global and local
# crops, student and teacher, with and without drop path. Past PyTorch's limit of 8, the rest run uncompiled.
_MOST_SHAPES = 256

_compilation: ContextVar[Compilation] = ContextVar("compilation", default="off")


@contextmanager
def compiled_as(compilation: Compilation) -> Iterator[None]:
    """Have every :func:`compilable` function run in this mode within the block."""
    token = _compilation.set(compilation)
    try:
        if compilation == "graphs":
            torch.compiler.cudagraph_mark_step_begin()
        is_off = compilation == "off"
        with nullcontext() if is_off else torch._dynamo.config.patch(recompile_limit=_MOST_SHAPES):
            yield
    finally:
        _compilation.reset(token)


def is_compiled() -> bool:
    """Return whether compiling is switched on here."""
    return _compilation.get() != "off"


def compilable(function: Callable[P, T]) -> Callable[P, T]:
    """Let :func:`compiled_as` compile a function. Its shapes must be fixed, and it must draw nothing."""

    @cache
    def compiled(compilation: Compilation) -> Callable[P, T]:
        return torch.compile(
            function, dynamic=False, mode="reduce-overhead" if compilation == "graphs" else None
        )

    @wraps(function)
    def chosen(*arguments: P.args, **options: P.kwargs) -> T:
        if torch.compiler.is_compiling() or not is_compiled():
            return function(*arguments, **options)
        return compiled(_compilation.get())(*arguments, **options)

    return chosen


def is_compiler_error(error: BaseException) -> bool:
    """Return whether an error came from compiling, so that the plain code may still work."""
    from torch._dynamo.exc import TorchDynamoException

    return isinstance(error, TorchDynamoException) or "cudagraph" in str(error).lower()

"""Seeds PyTorch's draws, without touching the caller's random state or another thread's draws.

Every random draw of ours is made on the CPU, so a seed gives the same draws on any device. PyTorch has one
global generator for all threads. Our own networks do without it. Code that is not ours can only be seeded
through it, so such blocks take turns. The two ways give the same numbers.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fewsight.core.seeds import derive_seed

_global_generator_lock = threading.RLock()
_generator: ContextVar[torch.Generator | None] = ContextVar("private_generator", default=None)
# The functions of ``torch.nn.init`` need no entry, because they pass on an argument ``generator``.
_DRAWING_FUNCTIONS = (torch.rand, torch.randn, torch.Tensor.uniform_, torch.Tensor.normal_)


def current_generator() -> torch.Generator | None:
    """Return what to pass as ``generator``: the block's private one, or ``None`` for the global one."""
    return _generator.get()


@contextmanager
def _drawing_from(generator: torch.Generator | None) -> Iterator[None]:
    token = _generator.set(generator)
    try:
        yield
    finally:
        _generator.reset(token)


@contextmanager
def seeded(seed: int, *purpose: str | int) -> Iterator[None]:
    """Seed the global generator for a block that runs a library's or a plugin's code, and then restore it."""
    with _global_generator_lock, torch.random.fork_rng(devices=[]), _drawing_from(None):
        torch.default_generator.manual_seed(derive_seed(seed, *purpose))
        yield


@contextmanager
def private_generator(seed: int, *purpose: str | int) -> Iterator[None]:
    """Seed a block of our own code in which every draw is given :func:`current_generator`."""
    with _drawing_from(torch.Generator().manual_seed(derive_seed(seed, *purpose))):
        yield


@contextmanager
def private_initialisation(seed: int, *purpose: str | int) -> Iterator[None]:
    """Seed a block that builds our own modules. PyTorch's layers take no generator, so it is passed in."""
    with private_generator(seed, *purpose), _PassingGenerator():
        yield


class _PassingGenerator(TorchFunctionMode):
    """Gives this thread's draws the current generator, where they name none."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        draws = "generator" in kwargs or func in _DRAWING_FUNCTIONS
        # Nothing is drawn on the meta device, where these would first import PyTorch's compiler, for seconds.
        if func is torch.nn.init.normal_ and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        if func is torch.randn and torch.empty(0).is_meta:
            return torch.empty(*args)
        if draws and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": current_generator()}
        return func(*args, **kwargs)

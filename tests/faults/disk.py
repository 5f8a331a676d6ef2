"""A disk that counts its changes, and goes wrong at a chosen one. Permissions would not stop root."""

import builtins
import errno
import io
import os
import signal
from contextlib import contextmanager
from dataclasses import dataclass

import pytest


class Killed(BaseException):
    """Raised by every later change too, so that nothing gets tidied up."""


def kill(kind, path, is_first):
    # The system frees a dead process's locks.
    if not path.endswith("lock"):
        raise Killed


def ctrl_c(kind, path, is_first):
    if is_first:
        signal.raise_signal(signal.SIGINT)


def full(kind, path, is_first):
    if kind == "write":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)


def refusing(code):
    def refuse(kind, path, is_first):
        raise OSError(code, os.strerror(code), path)

    return refuse


@dataclass
class Tally:
    changes: int = 0


@contextmanager
def disk(root, fault=None, at=0):
    """From change number ``at`` under ``root`` on, ``fault`` is called before each."""
    tally = Tally()

    def watched(real, kind, is_change):
        def call(path, *given, **named):
            text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
            if text.startswith(str(root)) and is_change(text, *given, **named):
                tally.changes += 1
                if fault and tally.changes > at:
                    fault(kind, text, tally.changes == at + 1)
            return real(path, *given, **named)

        return call

    def exists(path, *_, **__):
        return os.path.lexists(path)

    opening = watched(io.open, "write", lambda _, mode="r", *given, **named: bool(set(mode) & set("wax+")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builtins, "open", opening)
        patch.setattr(io, "open", opening)
        patch.setattr(os, "open", watched(os.open, "write", lambda _, how, *a, **k: how & os.O_CREAT))
        patch.setattr(os, "mkdir", watched(os.mkdir, "write", lambda path, *a, **k: not exists(path)))
        for name in ("replace", "rename", "link", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name), "other", exists))
        yield tally

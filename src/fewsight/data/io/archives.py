"""Zip and tar archives, unpacked once into the cache. Only plain files are written, and only inside it."""

import errno
import json
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify, say
from fewsight.core.results import Skipped
from fewsight.core.text import decode_text
from fewsight.data import limits
from fewsight.data.decoding.files import raise_if_system_fault
from fewsight.data.io.cache import (
    Lease,
    file_stamp,
    locked,
    private_opener,
    record_size,
    size_of,
    version_folder,
    writing_entry,
)
from fewsight.data.io.file_names import on_disk
from fewsight.data.io.room import make_room
from fewsight.data.layouts.walk import children, is_litter
from fewsight.data.names import split_in

_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    ValueError,
    RuntimeError,
)
_BAD_NAME = (errno.ENAMETOOLONG, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.EINVAL, errno.EILSEQ)
_BLOCK = 2**20
_UTF8_FLAG = 0x800
_VERSION = 2
"""Raise it when the same archive would be unpacked differently."""


class _Member(NamedTuple):
    """A file in an archive."""

    name: str
    open: Callable[[], IO[bytes] | None] | None
    """``None`` for a link or a device."""
    reading: str | None = None
    """How its name was read, if that was not as UTF-8."""


class _Contents(NamedTuple):
    """The record of an unpacked archive."""

    stamps: dict[str, str]
    """The size and time of each unpacked file, by its path, from which a lost or changed one is known."""
    skipped: list[dict[str, str]]
    reading: str | None
    """How names that are not UTF-8 were read. It is stored, so that every command can state it."""


class _Damaged(Exception):
    """One member cannot be read, though the rest of the archive may be."""

    pass


def is_archive(path: Path) -> bool:
    """Tell whether a file is a zip or a tar, by its name or its content."""
    with suppress(OSError, *DAMAGE):
        return path.name.lower().endswith(_SUFFIXES) or zipfile.is_zipfile(path) or tarfile.is_tarfile(path)
    return False


def unpack(archive: Path, encoding: str | None) -> tuple[Path, list[Skipped], Lease]:
    """Unpack an archive into the cache, unless it is there. ``encoding`` is that of a zip's names.

    Return the folder of its files, the entries that were left out, and a lease that keeps the folder.
    """
    folder = version_folder("archives", str(archive), f"{file_stamp(archive).decode()} {_VERSION} {encoding}")
    root = folder / "files"
    record = folder / "contents.json"
    with locked(folder):
        # The record is written last, so a killed unpacking starts again.
        saved = _read_contents(record) if root.is_dir() else None
        if saved is None:
            # It is unpacked even if that is too little.
            make_room(archive.stat().st_size)
            contents = _unpack_all(archive, root, encoding)
        else:
            contents = _restore(archive, root, saved, encoding)
        if contents != saved:
            with writing_entry(record) as file:
                file.write(json.dumps(contents._asdict()).encode())
            record_size(folder, size_of(root) + size_of(record))
        lease = Lease(folder)
    if contents.reading:
        notify(
            f"The names in {archive.name} are {contents.reading}. If they look wrong, name their encoding "
            "with --encoding.",
            kind="an archive's encoding guessed",
        )
    folders, files = children(root)
    if len(folders) == 1 and not files and not split_in(folders[0]):
        root /= folders[0]  # The folder that was packed, whose name is not a class.
    return root, [Skipped(**skip) for skip in contents.skipped], lease


def _read_contents(record: Path) -> _Contents | None:
    try:
        return _Contents(**json.loads(record.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _unpack_all(archive: Path, root: Path, encoding: str | None) -> _Contents:
    say(f"Unpacking {archive.name}")
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(0o700)
    contents = _Contents({}, [], None)
    try:
        for member in _members(archive, encoding):
            parts = _parts(member.name)
            contents = contents._replace(reading=member.reading)
            if not parts or ".." in parts or "\0" in member.name or Path(*parts).anchor:
                reason: str | None = "its path leads outside the archive"
            elif any(map(is_litter, parts)):
                continue
            else:
                reason = _write(member, _place(root, "/".join(parts)))
            if reason:
                contents.skipped.append({"path": member.name, "reason": reason})
            else:
                contents.stamps["/".join(parts)] = _stamp(_place(root, "/".join(parts)))
    except BaseException:
        shutil.rmtree(root, ignore_errors=True)
        raise
    return contents


def _restore(archive: Path, root: Path, contents: _Contents, encoding: str | None) -> _Contents:
    """Unpack again the files that were lost or changed. The rest stay, as a command may be reading them."""
    lost = {name for name, stamp in contents.stamps.items() if _stamp(_place(root, name)) != stamp}
    if not lost:
        return contents
    say(f"Unpacking {counted(len(lost), 'file')} of {archive.name} again")
    stamps = dict(contents.stamps)
    for member in _members(archive, encoding):
        name = "/".join(_parts(member.name))
        if name in lost:
            target = _place(root, name)
            target.unlink(missing_ok=True)
            if _write(member, target) is None:
                stamps[name] = _stamp(target)
                lost.remove(name)
    return _unpack_all(archive, root, encoding) if lost else contents._replace(stamps=stamps)


def _parts(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def _place(root: Path, name: str) -> Path:
    """Return where a member goes. Names are written as UTF-8 in any locale."""
    return root / on_disk(name)


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return "missing"
    return f"{status.st_size},{status.st_mtime_ns}"


def _write(member: _Member, target: Path) -> str | None:
    """Write a member to ``target``. Return the reason if it could not be written."""
    if member.open is None:
        return "a link or a special file in the archive"
    try:
        _make_folders(target.parent)
        with open(target, "xb", opener=private_opener) as file:
            file.writelines(_blocks(member.open))
    except _Damaged as damage:
        target.unlink()
        return f"damaged in the archive ({damage})"
    except OSError as error:
        if error.errno not in _BAD_NAME:
            raise
        return f"its name is repeated in the archive or cannot be a file name here ({error.strerror})"
    return None


def _make_folders(folder: Path) -> None:
    """Make a folder and its parents, all private. ``mkdir(parents=True)`` would leave the parents open."""
    if not folder.is_dir():
        _make_folders(folder.parent)
        folder.mkdir(0o700)


def _blocks(open_member: Callable[[], IO[bytes] | None]) -> Iterator[bytes]:
    try:
        if content := open_member():
            with content:
                yield from iter(partial(content.read, _BLOCK), b"")
    except (OSError, KeyError, *DAMAGE) as error:
        raise_if_system_fault(error, "the archive")
        raise _Damaged(error) from error


def _members(archive: Path, encoding: str | None) -> Iterator[_Member]:
    try:
        yield from _zip_members(archive, encoding) if _is_zip(archive) else _tar_members(archive)
    except (OSError, *DAMAGE) as error:
        raise_if_system_fault(error, archive)
        cause = str(error).partition("\n")[0].rstrip(":")
        raise FewsightError(f"{archive} is damaged or cut off ({cause}). Copy or pack it again.") from None


def _zip_members(archive: Path, encoding: str | None) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as packed:
        entries = [entry for entry in packed.infolist() if not entry.filename.endswith(("/", "\\"))]
        check_limits(archive, len(entries), sum(entry.file_size for entry in entries))
        for entry in entries:
            _check_depth(archive, entry.filename)
        if any(entry.flag_bits & 0x1 for entry in entries):
            raise FewsightError(f"{archive} needs a password. Unpack it, and name the folder.")
        decoded, reading = _decode_names(archive, entries, encoding)
        for entry in entries:
            is_link = stat.S_ISLNK(entry.external_attr >> 16)
            name = decoded.get(entry, entry.filename)
            yield _Member(name, None if is_link else partial(packed.open, entry), reading)


def _decode_names(
    archive: Path, entries: list[zipfile.ZipInfo], encoding: str | None
) -> tuple[dict[zipfile.ZipInfo, str], str | None]:
    """Decode, all together, the names whose encoding the zip does not state. Also say how they were read."""
    unmarked = [entry for entry in entries if not entry.filename.isascii() and not _states_encoding(entry)]
    # zipfile has read each as cp437, which keeps every byte. On Windows it also turns a backslash, which
    # may be half of a character, into a slash, but not in orig_filename.
    names = [entry.orig_filename.replace("\n", " ").encode("cp437") for entry in unmarked]
    try:
        decoded = decode_text(b"\n".join(names), encoding)
        lines = decoded.text.split("\n") if names else []
        return dict(zip(unmarked, lines, strict=True)), decoded.reading()
    except ValueError:
        raise FewsightError(
            f"The names in {archive.name} cannot be read as {encoding or 'text'}. Name their encoding with "
            "--encoding, or unpack it and name the folder."
        ) from None


def _states_encoding(entry: zipfile.ZipInfo) -> bool:
    """Tell whether a name is flagged as UTF-8, or came from the Unicode field that Python 3.12 reads."""
    has_unicode_field = entry.filename != entry.orig_filename.replace(os.sep, "/")
    return bool(entry.flag_bits & _UTF8_FLAG) or has_unicode_field


def _is_zip(archive: Path) -> bool:
    with archive.open("rb") as file:
        return file.read(2) == b"PK"


def _tar_members(archive: Path) -> Iterator[_Member]:
    with tarfile.open(archive) as packed:
        sizes: dict[str, int] = {}
        total = 0
        for count, entry in enumerate(packed, 1):
            sizes[entry.name] = sizes.get(entry.linkname, 0) if entry.islnk() else entry.size
            total += sizes[entry.name]
            check_limits(archive, count, total)
            _check_depth(archive, entry.name)
            if not entry.isdir():
                plain = entry.isfile() or (entry.islnk() and sizes[entry.name])
                yield _Member(entry.name, partial(packed.extractfile, entry) if plain else None)
        # tarfile takes a cut or a damaged header for the end, which would drop files silently.
        assert packed.fileobj is not None
        packed.fileobj.seek(packed.offset)
        if packed.fileobj.read(_BLOCK)[: tarfile.BLOCKSIZE] != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no proper end")


def _check_depth(archive: Path, name: str) -> None:
    if len(_parts(name)) - 1 > limits.FOLDER_DEPTH:
        raise FewsightError(
            f"{archive} has folders nested more than {limits.FOLDER_DEPTH} deep. Pack it with fewer levels."
        )


def check_limits(archive: Path, entries: int, size: int) -> None:
    """Refuse an archive that has, so far, too many entries or unpacked bytes."""
    if entries > limits.ARCHIVE_ENTRIES:
        excess = f"has more than {limits.ARCHIVE_ENTRIES:,} entries"
    elif size > limits.ARCHIVE_BYTES:
        excess = f"unpacks to more than {limits.ARCHIVE_BYTES // 2**30} GiB"
    elif size > limits.ARCHIVE_BYTES_AT_ANY_RATIO and size > limits.ARCHIVE_RATIO * archive.stat().st_size:
        excess = f"unpacks to more than {limits.ARCHIVE_RATIO} times its size"
    else:
        return
    raise FewsightError(f"{archive} {excess}. If you trust it, unpack it and name the folder.")

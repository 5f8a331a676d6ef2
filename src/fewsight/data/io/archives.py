"""Zip and tar archives, unpacked once into the cache. Only plain files are written, and only inside it."""

import errno
import json
import lzma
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
from fewsight.core.messages import say
from fewsight.core.results import Skipped
from fewsight.core.wording import counted
from fewsight.data import limits
from fewsight.data.decoding.system_faults import raise_if_system_fault
from fewsight.data.io.cache import Lease, file_stamp, locked, private_opener, version_folder, writing_entry
from fewsight.data.io.file_names import on_disk
from fewsight.data.layouts.walk import children, is_litter
from fewsight.data.names import split_in

_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_DAMAGE = (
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


class _Member(NamedTuple):
    name: str
    open: Callable[[], IO[bytes] | None] | None
    """``None`` for a link or a device."""


class _Contents(NamedTuple):
    stamps: dict[str, str]
    """The size and time of each unpacked file, by its path, from which a lost or changed one is known."""
    skipped: list[dict[str, str]]


class _Damaged(Exception):
    pass


def is_archive(path: Path) -> bool:
    with suppress(OSError, *_DAMAGE):
        return path.name.lower().endswith(_SUFFIXES) or zipfile.is_zipfile(path) or tarfile.is_tarfile(path)
    return False


def unpack(archive: Path) -> tuple[Path, list[Skipped], Lease]:
    """The folder with the archive's files, the entries that were left out, and a lease on the folder."""
    folder = version_folder("archives", str(archive), file_stamp(archive).decode())
    root, record = folder / "files", folder / "contents.json"
    with locked(folder):
        # The record is written last, so a killed unpacking starts again.
        saved = _read_contents(record) if root.is_dir() else None
        contents = _unpack_all(archive, root) if saved is None else _restore(archive, root, saved)
        if contents != saved:
            with writing_entry(record) as file:
                file.write(json.dumps(contents._asdict()).encode())
        lease = Lease(folder)
    folders, files = children(root)
    if len(folders) == 1 and not files and not split_in(folders[0]):
        root /= folders[0]  # The folder that was packed, whose name is not a class.
    return root, [Skipped(**skip) for skip in contents.skipped], lease


def _read_contents(record: Path) -> _Contents | None:
    try:
        return _Contents(**json.loads(record.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _unpack_all(archive: Path, root: Path) -> _Contents:
    say(f"Unpacking {archive.name}")
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(0o700)
    contents = _Contents({}, [])
    try:
        for member in _members(archive):
            parts = _parts(member.name)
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


def _restore(archive: Path, root: Path, contents: _Contents) -> _Contents:
    """Unpack again the files that were lost or changed. The rest stay, as a command may be reading them."""
    lost = {name for name, stamp in contents.stamps.items() if _stamp(_place(root, name)) != stamp}
    if not lost:
        return contents
    say(f"Unpacking {counted(len(lost), 'file')} of {archive.name} again")
    stamps = dict(contents.stamps)
    for member in _members(archive):
        name = "/".join(_parts(member.name))
        if name in lost:
            target = _place(root, name)
            target.unlink(missing_ok=True)
            if _write(member, target) is None:
                stamps[name] = _stamp(target)
                lost.remove(name)
    return _unpack_all(archive, root) if lost else _Contents(stamps, contents.skipped)


def _parts(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def _place(root: Path, name: str) -> Path:
    """Names are written as UTF-8 in any locale."""
    return root / on_disk(name)


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return "missing"
    return f"{status.st_size},{status.st_mtime_ns}"


def _write(member: _Member, target: Path) -> str | None:
    """Why the member could not be written, if it could not."""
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
    """``mkdir(parents=True)`` would leave all but the last open to other users."""
    if not folder.is_dir():
        _make_folders(folder.parent)
        folder.mkdir(0o700)


def _blocks(open_member: Callable[[], IO[bytes] | None]) -> Iterator[bytes]:
    try:
        if content := open_member():
            with content:
                yield from iter(partial(content.read, _BLOCK), b"")
    except (OSError, KeyError, *_DAMAGE) as error:
        raise_if_system_fault(error, "the archive")
        raise _Damaged(error) from error


def _members(archive: Path) -> Iterator[_Member]:
    try:
        with archive.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        yield from _zip_members(archive) if is_zip else _tar_members(archive)
    except (OSError, *_DAMAGE) as error:
        raise_if_system_fault(error, archive)
        cause = str(error).partition("\n")[0].rstrip(":")
        raise FewsightError(f"{archive} is damaged or cut off ({cause}). Copy or pack it again.") from None


def _zip_members(archive: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as packed:
        entries = [entry for entry in packed.infolist() if not entry.filename.endswith(("/", "\\"))]
        _check_limits(archive, len(entries), sum(entry.file_size for entry in entries))
        for entry in entries:
            _check_depth(archive, entry.filename)
        if any(entry.flag_bits & 0x1 for entry in entries):
            raise FewsightError(f"{archive} needs a password. Unpack it, and name the folder.")
        for entry in entries:
            name = entry.filename
            if not entry.flag_bits & 0x800:
                # macOS and Linux write UTF-8 without the flag that says so.
                with suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            yield _Member(
                name, None if stat.S_ISLNK(entry.external_attr >> 16) else partial(packed.open, entry)
            )


def _tar_members(archive: Path) -> Iterator[_Member]:
    with tarfile.open(archive) as packed:
        sizes: dict[str, int] = {}
        total = 0
        for count, entry in enumerate(packed, 1):
            sizes[entry.name] = sizes.get(entry.linkname, 0) if entry.islnk() else entry.size
            total += sizes[entry.name]
            _check_limits(archive, count, total)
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


def _check_limits(archive: Path, entries: int, size: int) -> None:
    if entries > limits.ARCHIVE_ENTRIES:
        excess = f"has more than {limits.ARCHIVE_ENTRIES:,} entries"
    elif size > limits.ARCHIVE_BYTES:
        excess = f"unpacks to more than {limits.ARCHIVE_BYTES // 2**30} GiB"
    elif size > limits.ARCHIVE_BYTES_AT_ANY_RATIO and size > limits.ARCHIVE_RATIO * archive.stat().st_size:
        excess = f"unpacks to more than {limits.ARCHIVE_RATIO} times its size"
    else:
        return
    raise FewsightError(f"{archive} {excess}. If you trust it, unpack it and name the folder.")

"""Zip and tar archives, unpacked once into the cache. Only plain files are written, and only inside it."""

import errno
import hashlib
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

from filelock import FileLock

from fewsight.core.errors import FewsightError
from fewsight.core.files import read_json
from fewsight.core.messages import say
from fewsight.core.outputs import write_json
from fewsight.core.results import Skipped
from fewsight.data import limits
from fewsight.data.cache import file_stamp, version_folder, writing_cache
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


class _Damaged(Exception):
    pass


def is_archive(path: Path) -> bool:
    with suppress(OSError, *_DAMAGE):
        return path.name.lower().endswith(_SUFFIXES) or zipfile.is_zipfile(path) or tarfile.is_tarfile(path)
    return False


def unpack(archive: Path) -> tuple[Path, list[Skipped]]:
    """The folder with the archive's files, and the entries that were left out."""
    folder = version_folder("archives", str(archive), hashlib.sha256(file_stamp(archive)).hexdigest()[:24])
    root, record = folder / "files", folder / "skipped.json"
    with writing_cache(), FileLock(folder / "lock"):
        # The record is written last, so a killed unpacking starts again.
        if not (record.exists() and root.is_dir()):
            say(f"Unpacking {archive.name}")
            shutil.rmtree(root, ignore_errors=True)
            root.mkdir()
            try:
                write_json(record, [skip.model_dump() for skip in _extract(archive, root)])
            except BaseException:
                shutil.rmtree(root, ignore_errors=True)
                raise
    folders, files = children(root)
    if len(folders) == 1 and not files and not split_in(folders[0]):
        root /= folders[0]  # The folder that was packed, whose name is not a class.
    return root, [Skipped(**skip) for skip in read_json(record)]


def _extract(archive: Path, root: Path) -> Iterator[Skipped]:
    for member in _members(archive):
        parts = [part for part in member.name.replace("\\", "/").split("/") if part not in ("", ".")]
        if not parts or ".." in parts or "\0" in member.name or Path(*parts).anchor:
            reason: str | None = "its path leads outside the archive"
        elif any(map(is_litter, parts)):
            continue
        else:
            reason = _write(member, root.joinpath(*parts))
        if reason:
            yield Skipped(path=member.name, reason=reason)


def _write(member: _Member, target: Path) -> str | None:
    """Why the member could not be written, if it could not."""
    if member.open is None:
        return "a link or a special file in the archive"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            file.writelines(_blocks(member.open))
    except _Damaged as damage:
        target.unlink()
        return f"damaged in the archive ({damage})"
    except OSError as error:
        if error.errno not in _BAD_NAME:
            raise
        return f"its name is repeated in the archive or cannot be a file name here ({error.strerror})"
    return None


def _blocks(open_member: Callable[[], IO[bytes] | None]) -> Iterator[bytes]:
    try:
        if content := open_member():
            with content:
                yield from iter(partial(content.read, _BLOCK), b"")
    except (OSError, KeyError, *_DAMAGE) as error:
        raise _Damaged(error) from error


def _members(archive: Path) -> Iterator[_Member]:
    try:
        with archive.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        yield from _zip_members(archive) if is_zip else _tar_members(archive)
    except (OSError, *_DAMAGE) as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise FewsightError(f"{archive} is damaged or cut off ({cause}). Copy or pack it again.") from None


def _zip_members(archive: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as packed:
        entries = [entry for entry in packed.infolist() if not entry.filename.endswith(("/", "\\"))]
        _check_limits(archive, len(entries), sum(entry.file_size for entry in entries))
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
            if not entry.isdir():
                plain = entry.isfile() or (entry.islnk() and sizes[entry.name])
                yield _Member(entry.name, partial(packed.extractfile, entry) if plain else None)
        # tarfile takes a cut or a damaged header for the end, which would drop files silently.
        assert packed.fileobj is not None
        packed.fileobj.seek(packed.offset)
        if packed.fileobj.read(_BLOCK)[: tarfile.BLOCKSIZE] != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no proper end")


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

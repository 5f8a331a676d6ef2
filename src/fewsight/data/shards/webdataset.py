"""The samples of a WebDataset shard: a tar in which the files of one sample share the start of a name."""

import json
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from fewsight.data.decoding.files import has_image_suffix, raise_if_system_fault
from fewsight.data.io.archives import DAMAGE
from fewsight.data.layouts.walk import is_litter
from fewsight.data.shards.contents import ShardContents
from fewsight.data.tables.columns import columns_by_role
from fewsight.data.tables.json_lines import cell_text

CLASS_EXTENSIONS = ("cls", "cls2", "class", "label", "index", "inx")
_LARGEST_FIELD = 2**20
_MOST_FIELDS = 1000
_RECORD_SIZES = (tarfile.RECORDSIZE, *(tarfile.BLOCKSIZE * 2**power for power in range(12)))


class _SampleFile(NamedTuple):
    name: str
    offset: int
    length: int


def split_name(name: str) -> tuple[str, str]:
    """Cut a member's name at the first dot of its last part, into its sample's key and its extension."""
    folder, slash, last = name.rpartition("/")
    stem, _, extension = last.partition(".")
    return folder + slash + stem, extension.lower()


def members_of(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yield the members that are no folders and no litter, under names without a leading ``./``."""
    while (member := archive.next()) is not None:
        member.name = member.name.removeprefix("./")
        if not member.isdir() and not any(map(is_litter, member.name.split("/"))):
            yield member


def read_tar(path: Path) -> ShardContents:
    """List an uncompressed shard. Of a damaged one, the samples before the damage are kept."""
    contents = ShardContents()
    samples: dict[str, dict[str, _SampleFile]] = defaultdict(dict)
    with path.open("rb") as file:
        key = None
        try:
            for member in _whole_members(file):
                key, extension = split_name(member.name)
                if not member.isfile() or member.issparse():
                    contents.left_out.append((member.name, "a link or a special file in the shard"))
                elif extension in samples[key]:
                    contents.left_out.append((member.name, "its name is repeated in the shard"))
                else:
                    samples[key][extension] = _SampleFile(member.name, member.offset_data, member.size)
        except (OSError, *DAMAGE) as error:
            raise_if_system_fault(error, path)
            # The last sample may have lost its label.
            samples.pop(key or "", None)
            rest = f"; only its first {len(samples):,} samples are read" if samples else ""
            contents.left_out.append(("", f"a shard that is damaged or cut off ({error}){rest}"))
        for key, members in samples.items():
            for own_key, own in _told_apart(key, members).items():
                _add_sample(contents, own_key, own, file)
    return contents


def _told_apart(key: str, members: dict[str, _SampleFile]) -> dict[str, dict[str, _SampleFile]]:
    """Part what only seems to be one sample, because its names have dots, as ``scan.v1.07.jpg`` has."""
    if len(members) == 1 or not any("." in extension for extension in members):
        return {key: members}
    by_stem: dict[str, dict[str, _SampleFile]] = defaultdict(dict)
    for extension, member in members.items():
        middle, _, last = extension.rpartition(".")
        by_stem[middle][last] = member
    samples: dict[str, dict[str, _SampleFile]] = defaultdict(dict)
    for middle, own in by_stem.items():
        has_image = any(has_image_suffix(f".{extension}") for extension in own)
        is_described = not own.keys().isdisjoint((*CLASS_EXTENSIONS, "json"))
        is_numbered = "" not in by_stem and any(map(str.isdecimal, middle))
        if middle and has_image and (is_described or is_numbered):
            samples[f"{key}.{middle}"] = own
        else:
            samples[key] |= {f"{middle}.{last}".lstrip("."): member for last, member in own.items()}
    return samples


def _whole_members(file: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", errors="backslashreplace") as archive:
        yield from members_of(archive)
        # tarfile takes a cut or a damaged header for the end, which would drop samples silently.
        file.seek(archive.offset)
        if file.read(2 * tarfile.BLOCKSIZE) != bytes(2 * tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no proper end")
        if any(block.strip(b"\0") for block in iter(lambda: file.read(_LARGEST_FIELD), b"")):
            raise tarfile.ReadError("more follows its end")
        # A writer pads the end to a whole record. A download that was cut short may leave far more zeros.
        padding = file.tell() - archive.offset - 2 * tarfile.BLOCKSIZE
        if not any(padding < record and file.tell() % record == 0 for record in _RECORD_SIZES):
            raise tarfile.ReadError(f"its last {padding:,} bytes are zeros")


def _add_sample(contents: ShardContents, key: str, members: dict[str, _SampleFile], file: IO[bytes]) -> None:
    images = [extension for extension in members if has_image_suffix(f".{extension}")]
    if not images:
        contents.left_out.append((key, f"a sample with no image, only {', '.join(members) or 'links'}"))
        return
    # Beside a JPEG, a PNG or a longer extension is as a rule its mask or its depth.
    image = members.pop(min(images, key=lambda extension: ("." in extension, extension == "png")))
    cells: dict[str, str] = {}
    # A class's number comes last, so that it gives way to a name.
    for extension, member in sorted(members.items(), key=lambda pair: pair[0] != "json"):
        if extension not in (*CLASS_EXTENSIONS, "json") or member.length > _LARGEST_FIELD:
            contents.unread.add(f".{extension}")
            continue
        file.seek(member.offset)
        try:
            text = file.read(member.length).decode("utf-8-sig")
            if extension == "json":
                cells |= _fields_of(json.loads(text))
            elif "label" not in columns_by_role([title for title, cell in cells.items() if cell]):
                cells["label"] = _checked_class(text)
        except (ValueError, RecursionError) as error:
            contents.left_out.append((image.name, f"its .{extension} cannot be read ({error})"))
            return
    if len(contents.fields.keys() | cells.keys()) > _MOST_FIELDS:
        contents.left_out.append((image.name, f"it brings the shard's fields to over {_MOST_FIELDS:,}"))
    else:
        contents.add(image.name, (image.offset, image.length), cells)


def _fields_of(record: Any) -> dict[str, str]:
    if not isinstance(record, dict):
        return {"json": cell_text(record)}
    return {title: cell_text(value) for title, value in record.items()}


def _checked_class(text: str) -> str:
    if not text.strip().isprintable():
        raise ValueError("it is not one line of text")
    return text.strip()

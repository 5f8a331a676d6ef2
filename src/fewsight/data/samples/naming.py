"""How microscopes and satellites name the files of one sample. ``docs/specimens.md`` lists the patterns."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.data import splits_0_1
from fewsight.data.decoding.headers import Header
from fewsight.data.structure import OFF, Structure, search_path

WILDCARD = "*"
"""Stands, in a sample's name, for whatever differs between its files."""

_BANDS = "the names of a satellite's bands"
_LOSSLESS = (".tif", ".tiff", ".png", ".jp2")
_NAMES_SAMPLED = 300
_LEAST_SHARE_OF_FILES = 0.8
_LEAST_SHARE_OF_WHOLE_SAMPLES = 0.6

_GUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_DYES = (
    *(
        "DAPI",
        "Hoechst",
        "CFP",
        "GFP",
        "FITC",
        "YFP",
        "Cy3",
        "RFP",
        "TRITC",
        "mCherry",
        "TxRed",
        "Cy5",
        "Cy7",
    ),
    *("red", "green", "blue", "yellow", "NIR", "Brightfield", "BF", "Phase", "DIC"),
)
"""In the order in which they are stacked: dyes by wavelength, and colours as RGB."""
_THUMBNAIL = re.compile(rf"_thumb(?:nail)?(?:{_GUID})?(?=\.tiff?$)", re.IGNORECASE)
_OVERLAY = re.compile(r"[_ -](?:overlay|merged?|composite)\.\w+$", re.IGNORECASE)
_DYE_AFTER_A_NUMBER = re.compile(rf"_w\d(?!{_GUID})([a-z][^_.]*)[_.]", re.IGNORECASE)
_DEPTH = re.compile(r"(?:(?:^|/)ZStep_|[_-]z_?)(?P<z>\d{1,4})(?=[/_.-])", re.IGNORECASE)
_FOLDER_OF_A_RESOLUTION = re.compile(r"(?<![^/])R\d0m(?=/)")
_QUALITY = re.compile(
    r"(?:^|[/_.-])(?:QA_[A-Z]+|[A-Z]+_QA|BQA|QA\d*|ST_(?:ATRAN|CDIST|DRAD|EMIS|EMSD|TRAD|URAD)|ATMOS_OPACITY"
    r"|[SV][AZ]A|SCL|AOT|WVP|TCI|PVI|CLD|SNW|Fmask|thumb_(?:small|large)|MSK_[^/]+)(?:_\d+m)?\.\w+$",
    re.IGNORECASE,
)


class Plane(NamedTuple):
    """The place of a file in its sample."""

    sample: str
    channel: str
    depth: int = 0
    metres: int = 0
    """The side of a pixel on the ground, where a band comes at several resolutions."""


@dataclass
class Planes:
    """Which files belong together."""

    of: dict[str, Plane] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Thumbnails and quality layers, each with its reason."""
    found_by: str = ""
    order: Sequence[str] = ()
    """The channels, if something other than their names decides their order."""

    def name_samples(self, table: str, channels: Sequence[str]) -> None:
        """Name each sample that a table lists after its first file."""
        self.found_by = f"the columns of {table}"
        self.order = list(dict.fromkeys([*self.order, *channels]))
        firsts: dict[str, str] = {}
        self.of = {
            file: plane._replace(sample=firsts.setdefault(plane.sample, file))
            for file, plane in self.of.items()
        }

    def sorted_channels(self, channels: Sequence[str]) -> list[str]:
        """Return the channels in the order in which they are stacked."""
        known = [name.casefold() for name in self.order or _DYES]

        def place(name: str) -> tuple[int, list[str]]:
            rank = known.index(name.casefold()) if name.casefold() in known else len(known)
            return rank, [part.zfill(9) for part in re.findall(r"\d+|\D+", name.casefold())]

        return sorted(channels, key=place)


class _Naming(NamedTuple):
    """A way to name channels. Every named group of its pattern differs between the files of a sample."""

    maker: str
    pattern: str
    prefix: str = ""
    sure: str = "(?!)"
    """Matches the names that can hardly mean anything else."""
    needs_measurements: bool = False
    """Whether, unless it is sure, the files must have more than 8 bits or a place on Earth."""


_NAMINGS = (
    _Naming("Opera's names", r"r\d+c\d+f\d+p(?P<z>\d+)-ch(?P<channel>\d+)", "ch", sure=""),
    _Naming(
        "Yokogawa's names", r"T\d{4}F\d{3}L\d\dA(?P<action>\d\d)Z(?P<z>\d+)C(?P<channel>\d\d)", "C", sure=""
    ),
    _Naming(
        "IN Cell's names",
        r"fld \d+ wv (?P<channel>[^)]+?)(?P<index> wix \d+)?(?: z (?P<z>\d+))?(?: time [^)]*)?\)",
        sure="",
    ),
    _Naming("Cytation's names", r"^[A-P]\d\d?_-?\d+_(?P<index>\d)_\d+_(?P<channel>[^_]+)_\d{3}\.", sure=""),
    _Naming("Cellomics' names", r"(?<![a-z])[A-P]\d\df\d\d+d(?P<channel>\d)(?=\.)", "d", sure=""),
    _Naming(
        "ImageXpress's names",
        rf"_w(?P<channel>\d)(?P<rest>{_GUID}|[a-z][^_.]*)?(?=[_.])",
        "w",
        sure=r"[A-P]\d\d(_s\d+)?_w\d",
    ),
    _Naming(
        _BANDS,
        r"(?:^|[_.-])(?:S(?P<product>[RT])_)?B(?:and)?(?P<channel>\d\d?A?(?:_VCID_\d)?)(?:_(?P<metres>\d+)m)?\.\w+$",
        "B",
        sure=r"^L[CETOM]0?\d|^S2[A-D]_|^T\d\d[A-Z]{3}_|_S[RT]_B|_\d0m\.",
        needs_measurements=True,
    ),
    _Naming("the channel in their names", r"[_ -]ch(?:annel)?_?(?P<channel>\d\d?)(?=[_.-])", "ch"),
    _Naming("the channel in their names", r"^C(?P<channel>\d)-", "C"),
    _Naming("the channel in their names", r"[_-]c(?P<channel>\d\d?)(?=[_.-])", "c", needs_measurements=True),
    _Naming("the dye in their names", rf"(?:^|[_ -])(?P<channel>{'|'.join(_DYES)})(?=[_.-])"),
)


def find_planes(
    paths: Sequence[str],
    structure: Structure,
    header_of: Callable[[str], Header | None],
    is_asked: bool = True,
    has_wells: Callable[[], bool] = lambda: False,
) -> Planes:
    """Tell from their names which of these image files are the channels and depths of one sample.

    Args:
        header_of: Gives what a file holds, or ``None`` if it cannot be read.
        is_asked: Whether the user gave the options for these very files, so that a pattern must match.
        has_wells: Tells whether a table beside them lists wells, so that ``B02`` is no satellite's band.
    """
    if structure.channel_pattern == OFF or splits_0_1.in_force():
        return Planes()
    lossless = [path for path in paths if path.lower().endswith(_LOSSLESS)]
    thumbnails = [path for path in lossless if "_thumb" in path.lower() and _THUMBNAIL.search(path)]
    if structure.channel_pattern is not None:
        planes = _by_users_pattern(sorted({*paths} - {*thumbnails}), structure.channel_pattern, is_asked)
    else:
        planes = _by_known_names(sorted({*lossless} - {*thumbnails}), len(paths) - len(thumbnails), header_of)
        if planes.found_by == _BANDS and has_wells():
            planes = Planes()
    if not planes.of and structure.z is not None:
        depths = {path: plane for path in paths if (plane := _plane(path, None, 0, "")).sample != path}
        planes = Planes(depths, found_by="the depth in their names") if _has_stacks(depths) else planes
    if thumbnails:
        originals = {re.sub(_GUID, "", path, flags=re.IGNORECASE) for path in lossless}
        for path in thumbnails:
            if planes.of or _THUMBNAIL.sub("", path) in originals:
                planes.left_out[path] = "a thumbnail"
    return planes


def _by_users_pattern(paths: Sequence[str], text: str, is_asked: bool) -> Planes:
    pattern = re.compile(text)
    group: str | int = "channel" if "channel" in pattern.groupindex else min(1, pattern.groups)
    planes = {}
    for path in paths:
        found, start = search_path(pattern, path)
        if found and found[group]:
            planes[path] = _plane(path, found, start, "", group)
    if _has_stacks(planes):
        reason = "its name does not match --channel-pattern"
        return Planes(planes, {path: reason for path in paths if path not in planes}, "--channel-pattern")
    if not is_asked:
        return Planes()
    cause = "No two files differ only in the part that it matches" if planes else "It matches no file's name"
    raise FewsightError(
        f"--channel-pattern '{text}' finds no channels. {cause}, such as {(paths or ['none'])[0]}. Put "
        "brackets "
        r"around all that differs between a sample's files, as in '_(ch\d)'."
    )


def _by_known_names(paths: Sequence[str], images: int, header_of: Callable[[str], Header | None]) -> Planes:
    some_names = [_name(path) for path in paths[:: len(paths) // _NAMES_SAMPLED + 1]]
    for naming in _NAMINGS:
        pattern = re.compile(naming.pattern, re.IGNORECASE)
        if not any(map(pattern.search, some_names)):
            continue
        is_of_a_satellite = naming.prefix == "B"
        quality = set(filter((_QUALITY if is_of_a_satellite else _OVERLAY).search, paths))
        planes = {
            path: _plane(path, found, path.rfind("/") + 1, naming.prefix)
            for path in paths
            if path not in quality and (found := pattern.search(_name(path)))
        }
        if _has_stacks(planes) and _is_borne_out(naming, planes, images - len(quality), header_of):
            left_out = dict.fromkeys(sorted(quality), "a quality layer or a preview")
            return Planes(_named_by_dye(planes) if naming.prefix == "w" else planes, left_out, naming.maker)
        if naming.prefix == "ch" and _has_stacks(planes):
            notify(
                "Some files are named as channels, but they are in colour or too few are, so each is taken "
                "as "
                r"an image. To stack them, give --channel-pattern '(?i)_(ch\d+)'. For example",
                kind="files named as channels not stacked",
                examples=list(planes)[:2],
            )
    return Planes()


def _named_by_dye(planes: dict[str, Plane]) -> dict[str, Plane]:
    """Call ``_w1DAPI`` by its dye, as another day's protocol may take the dyes in another order."""
    named = {
        path: plane._replace(channel=found[1])
        for path, plane in planes.items()
        if (found := _DYE_AFTER_A_NUMBER.search(_name(path)))
    }
    return named if len(set(named.values())) == len(set(planes.values())) else planes


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _plane(
    path: str, found: re.Match[str] | None, start: int, prefix: str, group: str | int = "channel"
) -> Plane:
    """Read a file's place from a match in the part of its path that begins at ``start``."""
    values = {name: value for name, value in found.groupdict().items() if value} if found else {}
    spans = (
        {(start + found.start(name), start + found.end(name)) for name in (group, *values)}
        if found
        else set()
    )
    depth = values.get("z", "")
    if (
        not depth
        and (own := _DEPTH.search(path))
        and all(end <= own.start() or own.end() <= at for at, end in spans)
    ):
        depth = own["z"]
        spans.add(own.span("z"))
    sample = path
    for begin, end in sorted(spans, reverse=True):
        sample = sample[:begin] + WILDCARD + sample[end:].removeprefix(WILDCARD)
    metres = values.get("metres", "")
    if metres:
        sample = _FOLDER_OF_A_RESOLUTION.sub(f"R{WILDCARD}m", sample)
    channel = prefix + found[group] if found else ""
    return Plane(
        sample, channel, int(depth) if depth.isdecimal() else 0, int(metres) if metres.isdecimal() else 0
    )


def _has_stacks(planes: dict[str, Plane]) -> bool:
    return len({plane.sample for plane in planes.values()}) < len({plane[:3] for plane in planes.values()})


def _is_borne_out(
    naming: _Naming, planes: dict[str, Plane], images: int, header_of: Callable[[str], Header | None]
) -> bool:
    """Tell whether the files are as channels are, and not photographs that happen to be named alike."""
    headers = (header_of(path) for path in list(planes)[:: len(planes) // 3 + 1])
    known = [header for header in headers if header is not None]
    if not known or any(header.bands > 1 for header in known):
        return False
    if all(re.search(naming.sure, _name(path)) for path in planes):
        return True
    if naming.needs_measurements and not all(header.is_measurement for header in known):
        return False
    channels = defaultdict(set)
    for plane in planes.values():
        channels[plane.sample].add(plane.channel)
    usual, count = Counter(map(frozenset, channels.values())).most_common(1)[0]
    are_alike = len(usual) > 1 and count >= _LEAST_SHARE_OF_WHOLE_SAMPLES * len(channels)
    return are_alike and len(planes) >= _LEAST_SHARE_OF_FILES * images

"""Turning a listing of files into a listing of samples: stacks of several files, and frames of videos."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify
from fewsight.core.results import Skipped
from fewsight.data.decoding.headers import read_header
from fewsight.data.decoding.stacks import Channel
from fewsight.data.decoding.video import FRAMES, file_of, frames_of
from fewsight.data.findings import Findings
from fewsight.data.io.listing import Files, Listing
from fewsight.data.names import unify_labels
from fewsight.data.samples.naming import Planes, find_planes
from fewsight.data.samples.wells import WELLS, well_of
from fewsight.data.structure import OFF
from fewsight.data.subjects import SubjectColumn

_VIDEOS = SubjectColumn(table="", title="The video", kind="video file", is_named=True)

Stack: TypeAlias = dict[str, list[str]]
"""The files of each channel of a sample, in order of depth."""


class Gathered(NamedTuple):
    """A listing of samples."""

    listing: Listing
    sources: list[list[int]]
    """For each sample, the rows of the listing of files that it was made of."""


def planes_in(listing: Listing, findings: Findings) -> Planes:
    """Return which files of a listing belong together. They are looked for only once."""
    source = listing.source
    if findings.planes is None and isinstance(source, Files):
        findings.planes = find_planes(
            listing.paths,
            findings.structure,
            lambda path: read_header(source.path(listing.paths.index(path))),
            is_asked=findings.asked.channel_pattern is not None,
            has_wells=findings.has_wells,
        )
    return findings.planes or Planes()


def files_by_sample(listing: Listing, findings: Findings) -> dict[str, list[str]]:
    """Return the files of each sample of a listing, by the sample's name."""
    planes = planes_in(listing, findings)
    samples = defaultdict(list)
    for path in listing.paths:
        if path not in planes.left_out:
            samples[planes.of[path].sample if path in planes.of else path].append(path)
    return samples


def gather_samples(listing: Listing, findings: Findings) -> Gathered:
    """Return a row for each sample, with all that was said of any of its files."""
    source = listing.source
    if not isinstance(source, Files):
        return Gathered(listing, [[row] for row in range(len(listing.paths))])
    is_listed = findings.listed_planes.of and findings.structure.channel_pattern != OFF
    planes = findings.listed_planes if is_listed else planes_in(listing, findings)
    stacks, left_out = whole_stacks(planes, listing.paths)
    if is_listed:
        unlisted = (path for path in listing.paths if path not in planes.of)
        left_out = dict.fromkeys(unlisted, f"not among the channels in {planes.found_by}") | left_out
    rows = {path: row for row, path in enumerate(listing.paths)}

    paths: list[str] = []
    names: list[str] = []
    sources: list[list[int]] = []
    channels: dict[int, list[Channel]] = {}
    for row, path in enumerate(listing.paths):
        if path in left_out:
            continue
        if path not in planes.of:
            paths += frames_of(path)
            names += frames_of(source.names[row])
            sources += [[row]] * (len(paths) - len(sources))
        elif stack := stacks.pop(planes.of[path].sample, None):
            channels[len(paths)] = [
                Channel(name, tuple(source.names[rows[file]] for file in files))
                for name, files in stack.items()
            ]
            sources.append([rows[file] for files in stack.values() for file in files])
            paths.append(planes.of[path].sample)
            names.append(source.names[sources[-1][0]])

    samples = replace(listing, source=replace(source, names=names, channels=channels, z=findings.structure.z))
    if paths != listing.paths:
        samples = replace(
            samples,
            paths=paths,
            labels=listing.labels and merged("label", unify_labels(listing.labels), sources, listing.paths),
            groups=listing.groups and merged("group", listing.groups, sources, listing.paths),
            splits=listing.splits and merged("split", listing.splits, sources, listing.paths),
            skipped=[*listing.skipped, *(Skipped(path=path, reason=why) for path, why in left_out.items())],
        )
        findings.move(
            [(listing.paths[row], path) for path, own in zip(paths, sources, strict=True) for row in own]
        )
    if channels:
        _describe_stacks(list(channels.values()), planes, findings)
    _add_videos_and_wells(source.root.name, paths, findings)
    return Gathered(samples, sources)


def whole_stacks(planes: Planes, paths: Sequence[str]) -> tuple[dict[str, Stack], dict[str, str]]:
    """Return the samples that have all the usual channels, and why each other file is left out."""
    left_out = {path: planes.left_out[path] for path in paths if path in planes.left_out}
    samples: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        if path in planes.of:
            samples[planes.of[path].sample].append(path)
    counts = Counter(
        name for files in samples.values() for name in {planes.of[file].channel for file in files}
    )
    usual = planes.sorted_channels([name for name, count in counts.items() if 2 * count > len(samples)])
    if samples and not usual:
        raise FewsightError(
            f"By {planes.found_by}, the files are the channels of {len(samples):,} samples, but no channel "
            f"is in most of them ({examples(sorted(counts))}). If they are not channels, give "
            "--channel-pattern none."
        )

    stacks = {}
    for sample, files in samples.items():
        stack: Stack = {name: [] for name in usual}
        fault = None
        for file in sorted(files, key=planes.of.__getitem__):
            plane = planes.of[file]
            last = planes.of[stack[plane.channel][-1]] if stack.get(plane.channel) else None
            if plane.channel not in stack:
                left_out[file] = (
                    f"the channel {plane.channel} is in only {counts[plane.channel]:,} of the "
                    f"{len(samples):,} samples; add it to the others to have it used"
                )
            elif last is None or last.depth != plane.depth:
                stack[plane.channel].append(file)
            elif last.metres < plane.metres:
                left_out[file] = "a coarser copy of a band"
            else:
                fault = f"its sample has two files for the channel {plane.channel}; remove one"
        if lacking := [name for name, own in stack.items() if not own]:
            fault = f"its sample lacks the channel {' and '.join(lacking)}; add that file"
        if fault:
            left_out = left_out | {file: fault for file in files if file not in left_out}
        else:
            stacks[sample] = stack
    return stacks, left_out


def merged(
    role: str, values: Sequence[str | None], sources: Sequence[Sequence[int]], files: Sequence[str]
) -> list[str | None]:
    """Give each sample the value that its files have. Stop if they have two."""
    result = []
    for rows in sources:
        given = {value: row for row in rows if (value := values[row])}
        if len(given) > 1:
            which = " and ".join(f"{files[row]} has '{value}'" for value, row in list(given.items())[:2])
            raise FewsightError(
                f"Two files that are named as the channels of one sample differ in their {role}: {which}. "
                "Correct one. If they are separate images, give --channel-pattern none."
            )
        result.append(next(iter(given), None))
    return result


def _describe_stacks(stacks: Sequence[Sequence[Channel]], planes: Planes, findings: Findings) -> None:
    names = [channel.name for channel in stacks[0]]
    depth = max(len(channel.files) for channels in stacks for channel in channels)
    parts = [f"{counted(len(names), 'channel')} ({examples(names, 13)})"] if len(names) > 1 else []
    parts += [f"up to {depth} depths"] if depth > 1 else []
    files = sum(len(channel.files) for channels in stacks for channel in channels)
    findings.sample_level = f"{' at '.join(parts)}, by {planes.found_by}"
    notify(
        f"{files:,} files make {counted(len(stacks), 'sample')} of {findings.sample_level}. To take each "
        "file as an image, give --channel-pattern none.",
        kind="files stacked into samples",
        count=files,
    )


def _add_videos_and_wells(root_name: str, paths: Sequence[str], findings: Findings) -> None:
    # With the folder's name, so that another folder's IMG_0001.MP4 or A01 is not taken for the same.
    start = f"{root_name}/" if root_name else ""
    videos: Mapping[str, str] = {_stem(path): file_of(path) for path in paths if file_of(path) != path}
    if videos:
        # A phone saves a clip beside its photograph, under the same name.
        findings.subjects[_VIDEOS] += [
            (path, start + videos[_stem(path)]) for path in paths if _stem(path) in videos
        ]
        notify(
            f"{FRAMES} frames, as one group, stand for each of {counted(len(videos), 'video')}",
            kind="frames taken from videos",
            examples=videos.values(),
        )
    if not any(column.kind == WELLS.kind for column in findings.subjects):
        wells = [(path, start + well) for path in paths if (well := well_of(path))]
        if len({well for _, well in wells}) < len(wells):
            findings.subjects[WELLS] += wells


def _stem(path: str) -> str:
    return path.rpartition(".")[0]

"""The frames that a camera fired in one burst, by the times in their EXIF tags."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import numpy as np

from fewsight.core.messages import counted, notify
from fewsight.data import splits_0_1
from fewsight.data.findings import Findings
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.subjects import SubjectColumn

BURSTS = SubjectColumn(table="", title="The burst", kind="burst by time", is_sure=False)

_LONGEST_GAP = 3
_LONGEST_BURST = 20
_LONGEST_GAP_OF_A_VISIT = 10
_LONGEST_VISIT = 120
"""All in seconds. A camera trap may wait between the frames of one visit, but then hours between visits."""
_FEWEST_VISITS = 8
_MOST_FRAMES = 100
"""More in so short a time come from a clock that stands still."""
_SHARE_THAT_SHOWS_SEVERAL_CAMERAS = 0.2


def add_bursts(images: ImageDataset, findings: Findings) -> None:
    """Add a subject for each burst among the images that have none."""
    facts = images.facts()
    if splits_0_1.in_force() or not facts["taken"].any():
        return
    grouped = {path for mentions in findings.subjects.values() for path, _ in mentions}
    rows = [
        row
        for row in np.flatnonzero(facts["taken"]).tolist()
        if images.paths[row] not in grouped and not images.groups[row]
    ]
    times = facts["taken"].tolist()
    cameras = _by_camera(images, rows, facts)
    runs = [run for own in cameras for run in _runs(own, times, _LONGEST_GAP)]

    def is_long(run: Sequence[int], seconds: float = _LONGEST_BURST) -> bool:
        return times[run[-1]] - times[run[0]] > seconds or len(run) > _MOST_FRAMES

    # A camera that mostly fires without a pause watches a line. One that seldom does had an animal linger.
    in_long_runs = sum(len(run) for run in runs if is_long(run))
    if 2 * in_long_runs >= len(rows) > 0:
        notify(
            f"{counted(in_long_runs, 'image')} of {images.name} were taken seconds apart without a pause, as "
            "on a line, so they are not taken as bursts. If several show one thing, name it in a column "
            "'group'.",
            kind="images taken without a pause not taken as bursts",
            count=in_long_runs,
        )
        return
    visits = [run for own in cameras for run in _runs(own, times, _LONGEST_GAP_OF_A_VISIT)]
    in_long_visits = sum(len(run) for run in visits if is_long(run, _LONGEST_VISIT))
    if len(visits) >= _FEWEST_VISITS and 2 * in_long_visits < len(rows):
        runs = visits
    bursts = [run for run in runs if len(run) > 1]
    mentions = []
    for run in bursts:
        start = datetime.fromtimestamp(times[run[0]], UTC)
        name = f"{start:%Y-%m-%d %H:%M:%S} {images.paths[run[0]].rpartition('/')[2]}"
        mentions += [(images.paths[row], name) for row in run]
    if mentions:
        # Nothing is split where only the images are wanted, so there even one burst is a group.
        findings.subjects[BURSTS._replace(is_named=findings.ignore_labels)] += mentions
        notify(
            f"By their EXIF times, {len(mentions):,} images of {images.name} are the frames of "
            f"{counted(len(bursts), 'burst')}. The frames of one burst are a group.",
            kind="bursts taken as groups",
            count=len(bursts),
        )


def _by_camera(images: ImageDataset, rows: Sequence[int], facts: np.ndarray) -> list[list[int]]:
    """Part the rows by camera. Cameras of one model are told apart by their batch, or by their folder."""
    cameras = list(zip(facts["camera"].tolist(), images.batches, strict=True))
    folders = [path.rpartition("/")[0] for path in images.paths]
    moments = list(zip(cameras, facts["taken"].tolist(), strict=True))
    folders_by_moment = defaultdict(set)
    for row in rows:
        folders_by_moment[moments[row]].add(folders[row])
    at_once = sum(len(folders_by_moment[moments[row]]) > 1 for row in rows)
    is_by_folder = at_once > _SHARE_THAT_SHOWS_SEVERAL_CAMERAS * len(rows)
    parts = defaultdict(list)
    for row in rows:
        parts[cameras[row], folders[row] if is_by_folder else ""].append(row)
    return list(parts.values())


def _runs(rows: Sequence[int], times: Sequence[float], longest_gap: float) -> Iterator[list[int]]:
    run: list[int] = []
    for row in sorted(rows, key=times.__getitem__):
        if run and times[row] - times[run[-1]] > longest_gap:
            yield run
            run = []
        run.append(row)
    yield run

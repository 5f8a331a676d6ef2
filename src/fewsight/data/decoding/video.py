"""A few frames of a video, each of which is an image named ``clip.mp4#1``."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from fewsight.core.extras import has_extra, install_command
from fewsight.data.decoding.files import as_unreadable, opened
from fewsight.data.decoding.picture import Layers, Picture, Unreadable, check_size, flattened

FRAMES = 4
_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".asf", ".mpg", ".mpeg", ".mts")
_FRAME = re.compile(rf"#([1-{FRAMES}])$")
# Among FFmpeg's other formats are playlists, which would open further files and addresses.
_OPTIONS = {"format_whitelist": "mov,avi,matroska,asf,mpeg,mpegts", "protocol_whitelist": "none"}
_ORIENTATIONS = {90: 8, 180: 3, 270: 6}
"""The EXIF tag for each anticlockwise turn that a player would give a frame."""


def is_video(name: str) -> bool:
    """Tell whether a name ends as that of a video does."""
    return name.lower().endswith(_VIDEO_SUFFIXES)


def frames_of(name: str) -> list[str]:
    """Return the names of a video's frames, or any other name by itself."""
    return [f"{name}#{number}" for number in range(1, FRAMES + 1)] if is_video(name) else [name]


def file_of(name: str) -> str:
    """Return the video that a frame is of, or any other name as it is."""
    return name[:-2] if name[-2:-1] == "#" and _FRAME.search(name) and is_video(name[:-2]) else name


def why_videos_are_unread() -> str | None:
    """Return the reason to leave videos out, if there is one."""
    return None if has_extra("video") else f"a video, which needs an extra: {install_command('video')}"


def read_frame(name: str) -> Picture:
    """Decode the frame in the middle of one of the equal parts of a video, or raise ``Unreadable``."""
    if reason := why_videos_are_unread():
        raise Unreadable(reason)
    import av

    path = file_of(name)
    with opened(path) as file, as_unreadable(path):
        try:
            frame = _frame_at(file, (int(name[-1]) - 0.5) / FRAMES)
            values = np.ascontiguousarray(frame.to_ndarray(format="rgb24"))
        except av.FFmpegError as error:
            # These carry the system's error numbers, though the fault is the file's.
            raise Unreadable(f"damaged or cut off ({error.strerror})") from None
    return flattened(Layers(values)).upright(_ORIENTATIONS.get(frame.rotation % 360))


def _frame_at(file: BinaryIO, share: float) -> Any:
    # Times and seeking are unreliable in what cameras write, and counting packets takes no decoding.
    with _packets(file) as packets:
        are_keyframes = [packet.is_keyframe for packet in packets if packet.size]
    wanted = int(share * len(are_keyframes))
    start = max((at for at, is_key in enumerate(are_keyframes[: wanted + 1]) if is_key), default=0)
    with _packets(file) as packets:
        frames = (frame for packet in islice(packets, start, None) for frame in packet.decode())
        last = deque(islice(frames, wanted - start + 1), maxlen=1)
    if not last:
        raise Unreadable("damaged or cut off (no frame can be decoded)")
    return last[0]


@contextmanager
def _packets(file: BinaryIO) -> Iterator[Iterator[Any]]:
    import av

    file.seek(0)
    with av.open(file, "r", container_options=_OPTIONS) as container:
        if not container.streams.video:
            raise Unreadable("a file with no video in it")
        stream = container.streams.video[0]
        check_size(stream.codec_context.height, stream.codec_context.width, 3)
        yield container.demux(stream)

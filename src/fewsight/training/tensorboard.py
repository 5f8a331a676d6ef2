"""The metrics log, again as TensorBoard events."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def tensorboard_log(
    folder: Path, is_wanted: bool, done: int
) -> Iterator[Callable[[Mapping[str, float]], None]]:
    if not is_wanted:
        yield lambda _: None
        return
    from torch.utils.tensorboard import SummaryWriter

    # Steps after the checkpoint will be taken again, so TensorBoard is told to forget them.
    with SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1) as writer:

        def write(line: Mapping[str, float]) -> None:
            for name in line.keys() - {"step"}:
                writer.add_scalar(name, line[name], int(line["step"]))

        yield write

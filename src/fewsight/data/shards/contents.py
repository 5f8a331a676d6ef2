"""What one pass over a shard finds."""

from dataclasses import dataclass, field


@dataclass
class ShardContents:
    """The images of one shard, each with its place and its fields."""

    names: list[str] = field(default_factory=list)
    """What each image is called within the shard."""
    places: list[tuple[int, int]] = field(default_factory=list)
    """In a tar, an image's offset and length. In Parquet, its row group and its row there."""
    fields: dict[str, list[str]] = field(default_factory=dict)
    """Each image's cell under each title, such as ``label``."""
    left_out: list[tuple[str, str]] = field(default_factory=list)
    """Names with their reasons. An empty name stands for the shard."""
    unread: set[str] = field(default_factory=set)
    """The kinds of further image, and of other files, that its samples have."""

    def add(self, name: str, place: tuple[int, int], cells: dict[str, str]) -> None:
        """Add one image. It need not have the fields that others have."""
        for title in cells.keys() - self.fields.keys():
            self.fields[title] = [""] * len(self.names)
        for title, column in self.fields.items():
            column.append(cells.get(title, ""))
        self.names.append(name)
        self.places.append(place)

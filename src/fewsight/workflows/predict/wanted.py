"""The files that ``predict`` is asked to write, checked before any slow work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fewsight.core.csv_text import write_columns
from fewsight.core.errors import FewsightError
from fewsight.core.messages import in_a_series
from fewsight.core.outputs import is_stream
from fewsight.data.io.file_names import on_disk
from fewsight.predictor.predictor import Predictor
from fewsight.predictor.result import ClassArea
from fewsight.workflows.predict.image_files import check_folder, stems_for
from fewsight.workflows.predict.maps import map_path

if TYPE_CHECKING:
    from fewsight.workflows.predict.areas import ReferencePoints

_WRITE_MASKS = "--write-masks"


@dataclass(frozen=True)
class Wanted:
    """Each is ``None`` unless it was asked for."""

    table: Path | None
    folder: Path | None
    option: str
    """The one that named the ``folder``."""
    map: Path | None
    reference: "ReferencePoints | None"
    points: Path | None

    @classmethod
    def of(
        cls,
        out: str | Path | None,
        write_masks: str | Path | None,
        heatmaps: str | Path | None,
        map: str | Path | None,
        reference: str | Path | None,
        points: str | Path | None,
        encoding: str | None,
    ) -> Self:
        """Refuse options that contradict each other, and places that cannot be written to."""
        if write_masks is not None and heatmaps is not None:
            raise FewsightError("A model writes masks or heat maps, and never both. Leave one of them out.")
        if map is None and (reference is not None or points is not None):
            raise FewsightError("--reference and --points-to-label are about a map. Add --map FILE.tif.")
        option, named = ("--heatmaps", heatmaps) if write_masks is None else (_WRITE_MASKS, write_masks)
        folder = None if named is None else Path(named).expanduser()
        if folder is not None:
            check_folder(folder, option)
        truth = None
        if reference is not None:
            from fewsight.workflows.predict.areas import ReferencePoints  # Slow to import.

            truth = ReferencePoints.read(reference, encoding=encoding)
        return cls(
            _table_path(out, "--out", (".csv", ".xlsx", ".parquet")),
            folder,
            option,
            None if map is None else map_path(map),
            truth,
            _table_path(points, "--points-to-label"),
        )

    def check(self, predictor: Predictor) -> None:
        """Refuse what this model cannot give."""
        if self.folder is not None and self.option != _WRITE_MASKS:
            predictor.check_heat_maps()
        elif self.folder is not None and predictor.legend is None:
            raise FewsightError(
                f"{predictor.name} is a model for {predictor.target.kind}, and paints no masks. --heatmaps "
                "shows where it looks."
            )
        if self.reference is not None:
            self.reference.check_classes(predictor.target.names)

    def files_of_scenes(self, scenes: Mapping[str, Path]) -> list[Path]:
        """Return the file of each scene's map."""
        stems = list(map(on_disk, stems_for(list(scenes))))
        if self.folder is not None and self.map is None:
            return [self.folder / f"{stem}.tif" for stem in stems]
        if self.map is None or self.folder is not None:
            raise FewsightError(
                f"{next(iter(scenes))} is a scene, which is mapped in windows. Say where its map goes, with "
                "either --map FILE.tif or --write-masks FOLDER."
            )
        if len(scenes) == 1:
            return [self.map]
        return [self.map.with_stem(f"{self.map.stem}-{stem.replace('/', '-')}") for stem in stems]

    def write_table(self, columns: Mapping[str, Sequence[Any]]) -> None:
        """Write the predictions, if a table was asked for."""
        if self.table is not None:
            write_columns(self.table, columns)

    def areas_of(self, maps: Sequence[Path], legend: Mapping[int, str]) -> list[ClassArea]:
        """Measure the classes on each map, and write any points to label."""
        if not maps:
            return []
        from fewsight.workflows.predict.areas import class_areas, write_points_to_label  # Slow to import.

        if self.points is not None:
            if len(maps) > 1:
                raise FewsightError("The maps are written. --points-to-label takes one scene at a time.")
            write_points_to_label(maps[0], legend, self.points)
        return [area for file in maps for area in class_areas(file, legend, self.reference)]


def _table_path(
    out: str | Path | None, option: str, suffixes: Sequence[str] = (".csv", ".xlsx")
) -> Path | None:
    if out is None:
        return None
    path = Path(out).expanduser()
    if path.suffix.lower() not in suffixes and not is_stream(path):
        raise FewsightError(
            f"{option} writes {in_a_series(suffixes, 'or')}, not {path}. Try {option} predictions.csv."
        )
    return path

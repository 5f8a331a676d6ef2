"""Giving a listing the labels of its annotations, unless class folders or a table go before them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from fewsight.core.messages import counted, notify, repeat_notice
from fewsight.core.results import Skipped
from fewsight.data.annotations.export_folder import ExportFolder
from fewsight.data.annotations.joining import AnnotatedImages, join_exports
from fewsight.data.annotations.reading import read_exports
from fewsight.data.findings import Findings
from fewsight.data.io.listing import Files, Listing
from fewsight.data.names import is_serial
from fewsight.data.tables.columns import column_key
from fewsight.targets.label_sets import EMPTY, SEPARATOR, label_set_text, parse_label_set
from fewsight.targets.masks import Masks
from fewsight.targets.multilabel import Multilabel

_TASKS_THAT_FOLDERS_CANNOT_GIVE = (Multilabel.kind, Masks.kind)


def read_annotations(folder: ExportFolder, formats: Mapping[str, str]) -> AnnotatedImages | None:
    """Read these annotation files, or return ``None`` if none of them describes an image."""
    exports = read_exports(folder, formats)
    return join_exports(folder, exports) if exports else None


def files_accounted_for(annotated: AnnotatedImages) -> set[str]:
    """Return the files that were read, or that belong to an export that was."""
    return {file for each in annotated.exports for file in (*each.files, *each.helpers, *each.passed_over)}


def are_asked_for(annotated: AnnotatedImages | None, findings: Findings) -> bool:
    """Tell whether the user's options rule out the folders as the source of the labels."""
    return findings.structure.task in _TASKS_THAT_FOLDERS_CANNOT_GIVE or _names_a_field(annotated, findings)


def _names_a_field(annotated: AnnotatedImages | None, findings: Findings) -> bool:
    fields = set(map(column_key, annotated.fields if annotated else []))
    return any(column_key(column) in fields for column in findings.structure.column)


def folders_go_first(annotated: AnnotatedImages, classes: Collection[str], findings: Findings) -> bool:
    """Tell whether folders are the classes, so that the annotations only show where the objects are."""
    if len(classes) < 2 or is_serial(classes) or are_asked_for(annotated, findings):
        return False
    names = {name.casefold() for name in _names_in(annotated.labels.values())}
    declares_classes = any(export.declares_classes for export in annotated.exports)
    return not (names and declares_classes) or any(name.casefold() in names for name in classes)


def with_annotated_splits(listing: Listing, annotated: AnnotatedImages) -> Listing:
    """Put the annotations' splits in place of the folders'."""
    own_splits = listing.splits or [None] * len(listing.paths)
    splits = [annotated.splits.get(path, own) for path, own in zip(listing.paths, own_splits, strict=True)]
    if splits != list(own_splits):
        notify(f"The splits come from the {annotated.layout}.", kind="splits read from annotations")
    return replace(listing, splits=splits)


def with_drawings(listing: Listing, annotated: AnnotatedImages) -> Listing:
    """Add the shapes, and list as left out the images that are missing, and not the files that were read."""
    if annotated.missing:
        notify(
            f"The annotations name {counted(len(annotated.missing), 'image')} that cannot be found. Add the "
            "files, or correct their names there",
            kind="annotations of missing images",
            examples=[f"{name} in {where}" for name, where in annotated.missing],
        )
    passed_over = {file: reason for each in annotated.exports for file, reason in each.passed_over.items()}
    accounted_for = files_accounted_for(annotated)
    skipped = [
        *(skip for skip in listing.skipped if skip.path not in accounted_for),
        *(Skipped(path=file, reason=reason) for file, reason in passed_over.items()),
        *(Skipped(path=name, reason=f"no such file ({where})") for name, where in annotated.missing),
    ]
    return replace(listing, skipped=skipped, drawings=annotated.drawings)


def notify_of_class_folders(annotated: AnnotatedImages) -> None:
    """Say that the folders gave the labels, and how to have the annotations give them."""
    option = f'--column "{annotated.fields[0]}"' if annotated.fields else "--task multilabel"
    notify(
        f"The labels come from the class folders, and not from the {annotated.layout}. To use those, give "
        f"{option}.",
        kind="class folders used in place of annotations",
    )


def with_annotated_labels(
    listing: Listing, annotated: AnnotatedImages, folders: Sequence[str], findings: Findings
) -> Listing:
    """Add the annotations' labels to those of any tables, which a listing has. ``folders`` are no classes."""
    tabled = {path: label for path, label in zip(listing.paths, listing.labels or [], strict=False) if label}
    if tabled and _names_a_field(annotated, findings):
        notify(
            f"As --column names a field of the {annotated.layout}, no table gives labels.",
            kind="tables not used",
        )
        tabled = {}
    if tabled and not _only_add(tabled, annotated, findings):
        return listing
    if not annotated.are_numbers:
        tabled = {path: _as_label_set(label) for path, label in tabled.items()}
    labels = {**annotated.labels, **tabled}
    if not labels:
        findings.add_unread_labels(
            f"The {annotated.layout} give no image a label. Export them again, in a format that can hold the "
            "kind of shape that was drawn."
        )
        return listing
    listing = replace(listing, labels=[labels.get(path) for path in listing.paths])
    findings.has_label_sets = findings.has_named_labels = not annotated.are_numbers
    if annotated.are_numbers:
        for image, label in annotated.labels.items():
            findings.label_places.setdefault(label, annotated.entries[image].where)
    findings.layout = annotated.layout
    findings.label_source = annotated.label_source
    for notice in annotated.folder.notices:
        repeat_notice(notice)
    source = f"{annotated.label_source} of the " if annotated.label_source else ""
    added = f", and from a table for {counted(len(tabled), 'image')}" if tabled else ""
    notify(f"The labels come from {source or 'the '}{annotated.layout}{added}.", kind="annotations used")

    # Whoever asks for predictions expects a row for every file.
    if annotated.copies and not findings.ignore_labels:
        listing = _without_copies(listing, annotated.copies)
    elif len(folders) > 1:
        notify(
            "As the annotations hold other labels, the folders are not taken as classes. If they are "
            "classes, say so in a table with the columns path and label. The folders",
            kind="folders not taken as classes",
            examples=folders,
        )
    if not findings.ignore_labels:
        _notify_of_unlabelled([path for path in listing.paths if path not in labels], annotated)
    return listing


def _only_add(tabled: Mapping[str, str], annotated: AnnotatedImages, findings: Findings) -> bool:
    """Tell whether tables add labels of the annotations' kind. If not, say that they alone are used."""
    clashes = [
        path
        for path, label in tabled.items()
        if annotated.labels.get(path, label).casefold()
        not in (label.casefold(), _as_label_set(label).casefold())
    ]
    names = {name.casefold() for name in _names_in(map(_as_label_set, tabled.values()))}
    is_akin = not names or any(name.casefold() in names for name in _names_in(annotated.labels.values()))
    if is_akin and not clashes and not findings.structure.column:
        return True
    differing = f" They differ for {counted(len(clashes), 'image')}" if clashes else ""
    notify(
        f"Only the table's labels are used, and not the {annotated.layout}. To use those, move the table out "
        f"of the folder, or name the annotation file as DATA.{differing}",
        kind="a table's labels used in place of annotations",
        examples=clashes,
    )
    return False


def _as_label_set(cell: str) -> str:
    return label_set_text(
        *parse_label_set(SEPARATOR.join(filter(None, map(str.strip, cell.split(SEPARATOR)))))
    )


def _names_in(texts: Iterable[str]) -> set[str]:
    return {name for text in set(texts) for name in parse_label_set(text).present}


def _without_copies(listing: Listing, copies: Mapping[str, str]) -> Listing:
    notify(
        f"Another format's export holds {counted(len(copies), 'picture')} again. Each is used once",
        kind="converted copies left out",
        examples=[f"{original} and not {copy}" for copy, original in copies.items()],
    )
    left_out = [Skipped(path=copy, reason=f"a copy of {original}") for copy, original in copies.items()]
    kept = only_images(listing, set(listing.paths) - copies.keys())
    return replace(kept, skipped=[*listing.skipped, *left_out])


def only_images(listing: Listing, paths: Collection[str]) -> Listing:
    """Return a listing of files with only these of its images."""
    assert isinstance(listing.source, Files)
    rows = [row for row, path in enumerate(listing.paths) if path in paths]
    return replace(
        listing,
        source=replace(listing.source, names=[listing.source.names[row] for row in rows]),
        paths=[listing.paths[row] for row in rows],
        labels=listing.labels and [listing.labels[row] for row in rows],
        splits=listing.splits and [listing.splits[row] for row in rows],
    )


def _notify_of_unlabelled(paths: Sequence[str], annotated: AnnotatedImages) -> None:
    if not paths:
        return
    advice = (
        "Label them, or leave them so"
        if annotated.are_numbers
        else "They do not show that anybody looked and found nothing. If that is so, list such images in a "
        f"table with the columns path and label, with the label {EMPTY}"
    )
    notify(
        f"The annotations leave {counted(len(paths), 'image')} unlabelled. {advice}",
        kind="images that annotations leave unlabelled",
        examples=paths,
    )

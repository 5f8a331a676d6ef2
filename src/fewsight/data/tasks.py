"""Which task a command's labels are for, and the one form that labels have for each.

Labels stay texts: a number as Python writes it, a grade as ``--order`` spells it, and several labels as
``label_set_text`` joins them.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify
from fewsight.data import splits_0_1
from fewsight.data.dataset import SetT
from fewsight.data.findings import Findings
from fewsight.data.label_checks import (
    check_outliers,
    notify_of_unknown_labels,
    refuse_different_measures,
    with_missing_columns_unknown,
)
from fewsight.data.limits import MOST_GRADES, MOST_LABELS
from fewsight.data.names import as_text, unify_labels
from fewsight.data.tables.listed_labels import (
    loose_lists,
    refuse_unclear_lists,
    set_of_cell,
    words_as_labels,
)
from fewsight.data.tables.numeric_cells import are_amounts, as_number, grade_key
from fewsight.targets.classes import Classes
from fewsight.targets.grades import Grades
from fewsight.targets.label_sets import EMPTY, SEPARATOR, label_set_text, parse_label_set
from fewsight.targets.multilabel import Multilabel
from fewsight.targets.numbers import Numbers
from fewsight.targets.registry import TARGETS

_FEW_VALUES = 20
_FEWEST_NUMBERS = 8
"""Under this, distinct whole numbers are likelier to be one image of each class."""
_EVEN_RATIO = 3
_LARGEST_NUMBER = 1e30


def with_task(sets: Sequence[SetT], findings: Sequence[Findings]) -> list[SetT]:
    """Settle the task of a command's sets, say what was inferred, and put their labels into its form."""
    has_own_target = any(not isinstance(label, str | None) for each in sets for label in each.labels)
    task = findings[0].structure.task
    if has_own_target or splits_0_1.in_force() or (task and TARGETS[task].reads_patches):
        return list(sets)
    labels = _Labels.of(sets, findings)
    if not labels.counts:
        return list(sets)
    try:
        kind = labels.task()
        order = labels.order() if kind == Grades.kind else ()
        forms = labels.forms(kind, order)
        if kind in (Numbers.kind, Grades.kind):
            refuse_different_measures(findings)
        if kind == Numbers.kind:
            check_outliers({forms[label]: place for label, place in labels.places.items()})
    except FewsightError as error:
        if findings[0].needs_labels:
            raise
        if findings[0].structure.task in (None, Classes.kind):
            return list(sets)
        notify(f"The labels are not used. {error}", kind="labels not read")
        return [replace(each, labels=[None] * len(each)) for each in sets]
    settled = [
        replace(each, labels=[label and forms[label] for label in each.labels], target_kind=kind, order=order)
        for each in sets
    ]
    if kind == Multilabel.kind:
        settled = with_missing_columns_unknown(settled, findings)
    if not findings[0].ignore_labels:
        _notify_of_task(settled, findings)
        if kind == Multilabel.kind:
            notify_of_unknown_labels([label for each in settled for label in each.labels if label])
    return settled


@dataclass(frozen=True)
class _Labels:
    """All the labels of a command's sets, with what is known of where they come from."""

    counts: Counter[str]
    places: Mapping[str, str]
    """For a label from a table or from Python: the first row that has it."""
    findings: Sequence[Findings]
    stored_kind: str | None
    """What a file of features records, as it does ``stored_order``."""
    stored_order: Sequence[str]

    @classmethod
    def of(cls, sets: Sequence[SetT], findings: Sequence[Findings]) -> "_Labels":
        counts = Counter(str(label) for each in sets for label in each.labels if label is not None)
        places = {label: place for each in reversed(findings) for label, place in each.label_places.items()}
        stored = next((each for each in sets if each.target_kind != Classes.kind), None)
        return cls(
            counts,
            {label: places[label] for label in counts if label in places},
            findings,
            None if stored is None else stored.target_kind,
            () if stored is None else stored.order,
        )

    @property
    def are_sets(self) -> bool:
        return self.stored_kind == Multilabel.kind or any(each.has_label_sets for each in self.findings)

    def _at(self, label: str) -> str:
        return (
            f"In {self.places[label]}, the label is '{label}'"
            if label in self.places
            else f"A label is '{label}'"
        )

    def task(self) -> str:
        """Return the task that was asked for, or else the one that the labels show."""
        if kind := self.findings[0].structure.task or self.stored_kind:
            return kind
        if self.are_sets:
            return Multilabel.kind if self._not_one_each() else Classes.kind
        # Folders are classes, whatever they are called.
        if not self.places:
            return Classes.kind
        numbers: Counter[float] = Counter()
        for label, count in self.counts.items():
            if (number := as_number(label)) is not None:
                numbers[number] += count
        if 2 * numbers.total() > self.counts.total() and not self._are_class_numbers(numbers):
            return self._task_of_numbers(numbers)
        refuse_unclear_lists(self.places)
        self._refuse_unread_figures()
        return Classes.kind

    def _refuse_unread_figures(self) -> None:
        """Stop at labels such as ``1:30`` that mostly differ, or that list numbers, as ``16 0`` does."""
        if any(character.isalpha() for label in self.counts for character in label):
            return
        are_distinct = len(self.counts) >= max(_FEWEST_NUMBERS, self.counts.total() / 2)
        for label in self.places:
            parts = label.split()
            if len(parts) > 1 and all(map(str.isdecimal, parts)):
                fix = "If it is several labels, give --task multilabel."
            elif are_distinct and as_number(label) is None:
                fix = "If it is an amount, write it as a plain number."
            else:
                continue
            raise FewsightError(f"{self._at(label)}. {fix} If it is a class, give --task classification.")

    def _not_one_each(self) -> list[str]:
        sets = {label: parse_label_set(label) for label in self.counts}
        return [label for label, (present, unknown) in sets.items() if len(present) != 1 or unknown]

    def _are_class_numbers(self, numbers: Counter[float]) -> bool:
        """Tell whether these are a few repeated whole numbers, or the ids of many classes."""
        if not all(number.is_integer() for number in numbers):
            return False
        is_repeated = 2 * len(numbers) <= numbers.total()
        if len(numbers) < _FEWEST_NUMBERS or (is_repeated and len(numbers) <= _FEW_VALUES):
            return True
        fewest, most = min(numbers.values()), max(numbers.values())
        runs_through = min(numbers) in (0, 1) and max(numbers) - min(numbers) == len(numbers) - 1
        if self.findings[0].structure.column:
            return runs_through and fewest == most > 1
        if runs_through:
            return fewest == most or fewest > 1
        return fewest > 2 and most <= _EVEN_RATIO * fewest

    def _task_of_numbers(self, numbers: Counter[float]) -> str:
        # Several images of each specimen repeat its measurement.
        are_measures = len(numbers) > _FEW_VALUES and not all(number.is_integer() for number in numbers)
        if are_measures or 2 * len(numbers) > numbers.total():
            return Numbers.kind
        shown = examples([f"{number:g}" for number in sorted(numbers)], 5)
        raise FewsightError(
            f"The {numbers.total():,} labels take {counted(len(numbers), 'value')} ({shown}), which could be "
            "grades, amounts or classes. Say which, with --task ordinal, --task regression or "
            "--task classification."
        )

    def order(self) -> tuple[str, ...]:
        """Return the grades from the lowest. Numbers that a stored order lacks find their place in it."""
        given = self.findings[0].structure.order or tuple(self.stored_order)
        keys = {grade_key(name): name for name in given}
        strays = [label for label in sorted(self.counts) if grade_key(label) not in keys]
        if not strays:
            return given
        words = [name for name in (*strays, *given) if as_number(name) is None]
        is_rising = not words and list(given) == sorted(given, key=float)
        if given and (self.findings[0].asked.order or not is_rising):
            raise FewsightError(
                f"{self._at(strays[0])}, which is not among the grades {', '.join(given)}. Correct it, or "
                f"name every grade in --order. The labels are: {examples(sorted(self.counts), 12)}."
            )
        if words:
            raise FewsightError(
                f"{self._at(words[0])}, which is no number, so the order of the grades is not known. Give it "
                f"from the lowest to the highest, as in --order none,mild,severe. The labels are: "
                f"{examples(sorted(self.counts), 12)}."
            )
        order = tuple(sorted({*given, *(_plain(label) for label in strays)}, key=float))
        if len(order) > MOST_GRADES:
            raise FewsightError(
                f"The labels take {len(order):,} values, and a scale has at most {MOST_GRADES} grades. Use "
                "--task regression."
            )
        return order

    def forms(self, kind: str, order: Sequence[str]) -> Mapping[str, str]:
        """Return what each label is to be written as."""
        if kind == Multilabel.kind:
            return self._as_sets()
        if self.are_sets and (odd := self._not_one_each()):
            fault = "no label" if odd[0] == EMPTY else f"the labels '{odd[0]}'"
            place = f" ({self.places[odd[0]]})" if odd[0] in self.places else ""
            raise FewsightError(
                f"An image has {fault}{place}, and {kind} takes exactly one for each. Give --task "
                "multilabel, or name one column with --column."
            )
        convert: Callable[[str], str] = self._as_number if kind == Numbers.kind else str
        if kind == Grades.kind:
            grades = {grade_key(name): name for name in order}
            return {label: grades[grade_key(label)] for label in self.counts}
        return {label: convert(label) for label in self.counts}

    def _as_number(self, label: str) -> str:
        number = as_number(label)
        if number is None or abs(number) > _LARGEST_NUMBER:
            otherwise = (
                "" if self.findings[0].structure.task else " If they are classes, give --task classification."
            )
            raise FewsightError(
                f"{self._at(label)}, which is not a plain number. Write the number alone, or leave the cell "
                f"empty if it is not known.{otherwise}"
            )
        return _plain(label)

    def _as_sets(self) -> dict[str, str]:
        texts = {label: set_of_cell(label, SEPARATOR) for label in self.counts}
        if not any(SEPARATOR in text for text in texts.values()):
            cells = [label for label in self.places if texts[label] != EMPTY]
            parted = loose_lists(cells) or (words_as_labels(cells) if self.findings[0].asked.task else {})
            if parted and not any(each.has_named_labels for each in self.findings):
                notify(
                    "Cells are parted into labels at their spaces. To keep a label of several words whole, "
                    "part some row's labels by semicolons",
                    kind="labels parted at spaces",
                    examples=[" + ".join(names) for names in parted.values() if len(names) > 1],
                )
                texts |= {
                    cell: label_set_text(names) for cell, names in (words_as_labels(cells) | parted).items()
                }
        sets = {label: parse_label_set(text) for label, text in texts.items()}
        written = [name for label, own in sets.items() for name in (*own.present, *own.unknown)]
        spellings = {
            name: unified or name for name, unified in zip(written, unify_labels(written), strict=True)
        }
        if len(set(spellings.values())) > MOST_LABELS:
            raise FewsightError(
                f"The images have {len(set(spellings.values())):,} different labels, and a model takes at "
                f"most {MOST_LABELS:,}. Check that the right column is read, and name it with --column."
            )
        return {
            label: label_set_text(map(spellings.__getitem__, present), map(spellings.__getitem__, unknown))
            for label, (present, unknown) in sets.items()
        }


def _plain(number: str) -> str:
    return str(as_text(float(number) + 0.0))


def _notify_of_task(sets: Sequence[SetT], findings: Sequence[Findings]) -> None:
    """State a task that was inferred, unless it is classes from names; and an order that was."""
    first = next(each for each in sets if each.is_labelled.any())
    kind = first.target_kind
    structure = findings[0].structure
    labels = {label for each in sets for label in each.labels if label}
    if kind == Grades.kind and not structure.order:
        notify(
            f"The grades are taken to rise as {', '.join(first.order)}.", kind="the order of grades inferred"
        )
    elif kind == Grades.kind and (unused := [name for name in findings[0].asked.order if name not in labels]):
        notify(
            "No image has these grades, so they are never predicted",
            kind="grades without images",
            examples=unused,
        )
    if structure.task:
        return
    are_from_a_table = any(each.label_places and each.label_source for each in findings)
    if kind != Classes.kind:
        found = (
            "Images have several labels or none"
            if kind == Multilabel.kind
            else f"The labels are {TARGETS[kind].noun}"
        )
        notify(
            f"{found}, so the task is {kind}. --task names another.",
            kind="the task was inferred",
        )
    elif are_from_a_table and len(labels) > 2 and are_amounts(labels):
        notify(
            f"The labels are {len(labels):,} repeated numbers, so the task is classification. If they "
            "are grades or amounts, give --task ordinal or --task regression.",
            kind="the task was inferred",
        )

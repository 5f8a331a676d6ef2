"""The result row that terminal tables, JSON, CSV, figures and reports are all views of."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, WrapValidator, computed_field, model_validator
from pydantic.fields import FieldInfo

from fewsight.core.csv_text import write_csv
from fewsight.core.display import as_html, one_line
from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.messages import Notice, as_notice

if TYPE_CHECKING:
    import pandas

LEVEL = 0.05
"""The significance level of every test. Every interval covers 1 - LEVEL."""

ShownAs = Literal["percent", "number"]
"""A ``percent`` is stored as a fraction, and its differences are shown in points."""


class Record(BaseModel):
    """Frozen output. An undefined number is ``None``, never NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class RowRecord(Record, Mapping[str, Any]):
    """A record in a list. It is a mapping from its fields' names too, as which pandas reads it."""

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        return iter([*type(self).model_fields, *(self.model_extra or ())])

    def __len__(self) -> int:
        return len(type(self).model_fields) + len(self.model_extra or ())

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name] if name in type(self).model_fields else (self.model_extra or {})[name]


class ResultRow(RowRecord):
    """One score with its 95% interval."""

    encoder: str
    dataset: str
    protocol: str
    metric: str
    value: float | None
    low: float | None
    high: float | None
    p: float | None = None
    p_adjusted: float | None = None
    baseline: float | None = None
    """What knowing nothing about the images scores: for accuracy, the majority rate."""
    n: int | None = None
    """How many images were scored."""
    label_fraction: float = 1.0
    note: str = ""
    deviation: float | None = None
    """The standard deviation of ``value`` over bootstrap samples of the test set, if asked for."""
    higher_is_better: bool = True
    shown_as: ShownAs = "percent"

    def gain(self, difference: float) -> float:
        """Return a ``difference`` in this row's metric with the sign that makes an improvement positive."""
        return difference if self.higher_is_better else -difference

    @property
    def beats_baseline(self) -> bool:
        """Whether the whole interval lies on the better side of the baseline."""
        if self.low is None or self.high is None or self.baseline is None:
            return False
        return min(self.gain(self.low - self.baseline), self.gain(self.high - self.baseline)) > 0


class Difference(ResultRow):
    """``encoder`` minus ``reference``, paired on the same images."""

    reference: str

    @property
    def direction(self) -> Literal["better", "worse", "unclear"]:
        """How ``encoder`` stands to ``reference``: unclear unless the interval and any test show it."""
        p = self.p if self.p_adjusted is None else self.p_adjusted
        if p is not None and p >= LEVEL:
            return "unclear"
        if self.low is None or self.high is None or self.low <= 0 <= self.high:
            return "unclear"
        return "better" if self.gain(self.low) > 0 else "worse"


class Skipped(RowRecord):
    """A file that was left out, and why."""

    path: str
    reason: str


def _keep_notice(value: Any, validate: Callable[[Any], str]) -> str:
    # Validation would turn a Notice into a bare string.
    return value if isinstance(value, Notice) else validate(value)


class WithNotices(Record):
    """A record whose notices keep their kinds, counts and examples when it is stored and read back."""

    notices: list[Annotated[str, WrapValidator(_keep_notice)]] = []

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def notice_records(self) -> list[dict[str, Any]]:
        """The ``kind``, ``count`` and ``examples`` of each notice."""
        return [as_notice(notice).record() for notice in self.notices]

    @model_validator(mode="before")
    @classmethod
    def _join_notices_to_their_records(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or "notice_records" not in fields:
            return fields
        fields = dict(fields)
        records = fields.pop("notice_records")
        try:
            pairs = zip(fields["notices"], records, strict=True)
            fields["notices"] = [Notice.from_record(text, record) for text, record in pairs]
        except (KeyError, TypeError) as error:
            raise ValueError("notice_records do not describe the notices") from error
        return fields


class Result(WithNotices):
    """What a public function returns; ``--json`` prints it."""

    main_table: ClassVar[str | None] = None
    """The field that :meth:`to_frame` gives by default. Without one, the result is itself one row."""

    def to_frame(self, table: str | None = None) -> "pandas.DataFrame":
        """Return the main table as a pandas DataFrame, or the list of rows that ``table`` names."""
        pandas = import_pandas()
        table = table or self.main_table
        if table is None:
            return pandas.DataFrame([self.model_dump(exclude={"notice_records"})])
        tables = {name: row for name, field in type(self).model_fields.items() if (row := _row_type(field))}
        if table not in tables:
            raise unknown_name("table", table, tables)
        rows = [row.model_dump() for row in getattr(self, table)]
        return pandas.DataFrame(rows, columns=None if rows else list(tables[table].model_fields))

    def __repr__(self) -> str:
        return one_line(self)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return as_html(self)


def import_pandas() -> Any:
    """Return pandas, which fewsight does not install."""
    try:
        import pandas
    except ImportError:
        raise FewsightError("A DataFrame needs pandas: pip install pandas") from None
    return pandas


def _row_type(field: FieldInfo) -> type[Record] | None:
    """Return the kind of record that a field is a list of, if it is one."""
    (member,) = get_args(field.annotation) if get_origin(field.annotation) is list else (None,)
    return member if isinstance(member, type) and issubclass(member, Record) else None


class ScoredResult(Result):
    """A result that holds scores."""

    main_table = "results"

    summary: str = ""
    """The finding, in plain words."""
    results: list[ResultRow] = []
    differences: list[Difference] = []
    group_scores: list[ResultRow] = []
    """With one answer for each group, where every group has one label. A baseline's row may follow."""
    batch_scores: list[ResultRow] = []
    """The same for batches that were held out whole, where the other scores are on known ones."""
    skipped: list[Skipped] = []


def write_rows(path: Path, rows: Sequence[Record], kind: type[Record] = ResultRow) -> None:
    """Write ``rows`` as a CSV table with a column for each field of ``kind``."""
    columns = list(kind.model_fields)
    write_csv(path, columns, ([getattr(row, column) for column in columns] for row in rows))

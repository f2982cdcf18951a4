"""A command's input table: its columns, its notation, and the source of its rows as Arrow batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import pyarrow as pa

from s2spark.exceptions import InputError
from s2spark.table.parsing import (
    MISSING,
    Notation,
    find_columns,
    match_names,
    normalize_categories,
    normalize_name,
    normalize_text,
)
from s2spark.table.text import is_numeric_type

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

T = TypeVar("T")
Batches = Iterator[pa.RecordBatch]


@dataclass(frozen=True)
class ReadOptions:
    """The reading options of the command line."""

    input_format: str | None = None
    reader_options: Mapping[str, str] = field(default_factory=dict)
    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    missing: Sequence[str] = ()
    encoding: str = "utf-8"
    labels: Sequence[str] = ()  # the columns to which an entry LABEL=TEXT of `missing` can apply
    # If True, files that are valid UTF-8 are decoded as UTF-8 regardless of `encoding`.
    prefers_utf8: bool = False
    keeps_empty_rows: bool = False

    def __post_init__(self) -> None:
        if self.decimal and self.decimal == self.thousands:
            raise InputError("--decimal and --thousands must differ.")

    @classmethod
    def from_arguments(cls, args: Namespace) -> ReadOptions:
        return cls(
            args.input_format and args.input_format.lower(),
            dict(args.read_option),
            args.separator,
            args.decimal,
            args.thousands,
            tuple(args.missing),
            args.encoding,
            tuple(vars(args).get("labels") or ()),
            # `suggest` always writes UTF-8, so --encoding may not apply to the --validation file.
            prefers_utf8=bool(vars(args).get("validation")),
            keeps_empty_rows=args.command == "score",  # `score` writes one output row per input row
        )

    @property
    def explicit_decimal(self) -> str | None:
        """The decimal mark that `decimal` or `thousands` determines."""
        return self.decimal or {".": ",", ",": "."}.get(self.thousands or "")

    def build_notation(self, inferred_decimal: str | None = None) -> Notation:
        missing = _normalize_missing([*MISSING, *self.missing])
        column_missing = {}
        for label in self.labels:
            prefix = normalize_text(f"{label}=")
            if texts := [text[len(prefix) :] for text in missing if normalize_text(text).startswith(prefix)]:
                column_missing[normalize_name(label)] = _normalize_missing(texts)
        return Notation(
            self.explicit_decimal or inferred_decimal or ".",
            self.thousands or "",
            missing,
            column_missing=column_missing,
        )


class Field(NamedTuple):
    """A column's name and type."""

    name: str
    # "number", "string", "boolean", "vector" (including numeric arrays), or the Spark name of any other type.
    type_name: str


class BatchSource(ABC):
    """The rows of a table. A batch has at least the requested `columns`, under their exact names."""

    @abstractmethod
    def aggregate(self, function: Callable[[Batches], T], columns: Sequence[str]) -> T:
        """Return the sum of `function` over the partitions' batches. It must accept an empty partition."""

    @abstractmethod
    def read_head(self, row_count: int, columns: Sequence[str]) -> pa.Table:
        """Return the `columns` of the first `row_count` rows."""

    @abstractmethod
    def filter(self, predicate: Callable[[pa.RecordBatch], pa.Array], columns: Sequence[str]) -> BatchSource:
        """Return a source of the rows for which `predicate`, which reads `columns`, is true."""

    @property
    def frame(self) -> DataFrame:
        raise TypeError("A local table has no DataFrame.")


@dataclass(frozen=True)
class LocalSource(BatchSource):
    """Rows that this process reads. Each call of `read_batches` reads them again."""

    read_batches: Callable[[], Batches]
    schema: pa.Schema

    def aggregate(self, function: Callable[[Batches], T], columns: Sequence[str]) -> T:
        return function(self.read_batches())

    def read_head(self, row_count: int, columns: Sequence[str]) -> pa.Table:
        batches = take_first_rows(self.read_batches(), row_count)
        return pa.Table.from_batches(batches, self.schema).select(list(dict.fromkeys(columns)))

    def filter(self, predicate: Callable[[pa.RecordBatch], pa.Array], columns: Sequence[str]) -> LocalSource:
        return LocalSource(
            lambda: (batch.filter(predicate(batch)) for batch in self.read_batches()), self.schema
        )


@dataclass(frozen=True)
class Table:
    """An input of a command. Column names match in any letter case and spacing."""

    location: str
    source: BatchSource
    types: Mapping[str, str]  # maps each column name to its `Field.type_name`, in column order
    notation: Notation
    is_decimal_known: bool = False  # whether an option or a value determines the decimal mark
    separator: str | None = None  # CSV and spreadsheets only
    header: Sequence[str] = ()  # CSV and spreadsheets only: the column names as written in the file
    input_files: Sequence[str] = ()  # the paths or URIs of the files that are read

    def __str__(self) -> str:
        return f"'{self.location}'"

    @property
    def columns(self) -> list[str]:
        return list(self.types)

    @property
    def frame(self) -> DataFrame:
        """The rows of a table that Spark reads, with one column for each of `columns`."""
        return self.source.frame

    def filter_present(self, names: Sequence[str | None]) -> list[str]:
        """Return the `names` that match a column. None, for an option that is not set, matches no column."""
        matches = match_names(filter(None, names), self.columns)
        return [name for name in names if name and name in matches]

    def find_columns(self, names: Iterable[str]) -> list[str]:
        """Return the columns that match the distinct `names`, or raise `InputError`."""
        return find_columns(names, self.columns, str(self))

    def find_column(self, name: str) -> str:
        """Return the column that matches `name`, or raise `InputError`."""
        return self.find_columns([name])[0]

    def find_fields(self, names: Iterable[str]) -> list[Field]:
        return [Field(name, self.types[name]) for name in self.find_columns(names)]

    def match_columns(self, patterns: Sequence[str]) -> list[str]:
        """Return the columns that match `patterns` (names, comma-separated lists or wildcards), in that order."""
        names = []
        for argument in patterns:
            for pattern in self.filter_present([argument]) or split_names([argument]):
                wildcard_matches = (
                    name for name in self.types if fnmatchcase(normalize_text(name), normalize_text(pattern))
                )
                names += self.filter_present([pattern]) or list(wildcard_matches) or [pattern]
        return list(dict.fromkeys(self.find_columns(names)))


def _normalize_missing(texts: Sequence[str]) -> tuple[str, ...]:
    """Return the distinct `texts`, normalized like the values that they are compared with: -1.0 as -1."""
    return tuple(dict.fromkeys(normalize_categories(pa.array(texts, pa.string())).to_pylist()))


def split_names(comma_separated_lists: Sequence[str]) -> list[str]:
    return [name.strip() for names in comma_separated_lists for name in names.split(",") if name.strip()]


def take_first_rows(batches: Iterable[pa.RecordBatch], row_count: int) -> Batches:
    """Yield the first `row_count` rows of `batches`, and read no further batch."""
    for batch in batches:
        yield batch.slice(0, row_count)
        if (row_count := row_count - len(batch)) <= 0:
            return


def get_type_name(data_type: pa.DataType) -> str:
    """Return the `Field.type_name` of an Arrow type."""
    if pa.types.is_dictionary(data_type):
        return get_type_name(data_type.value_type)
    if is_numeric_type(data_type):
        return "number"
    if pa.types.is_struct(data_type):  # Spark stores vectors in Parquet as structs
        return (
            "vector"
            if [child.name for child in data_type] == ["type", "size", "indices", "values"]
            else "struct"
        )
    name = str(data_type).removeprefix("large_").removeprefix("fixed_size_")
    if name.startswith("list"):
        return "vector" if is_numeric_type(data_type.value_type) else "array"
    name = "".join(takewhile(str.isalpha, name))
    return {"bool": "boolean", "null": "string"}.get(name, name)

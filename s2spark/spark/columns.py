"""Resolve and validate the user's columns."""

from __future__ import annotations

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import BooleanType, DataType, NullType, NumericType, StructField, StructType

from s2spark.core.data.folds import NO_GROUP
from s2spark.exceptions import InputError

UNKNOWN = "__unknown"  # the class name that StringIndexer assigns to nulls with handleInvalid="keep"
ONE_VS_REST_LABEL = "mc2b$"


def quote_name(name: str) -> str:
    """Return `name` in backticks, so that Spark reads it as one identifier."""
    return "`" + name.replace("`", "``") + "`"


def find_column(frame: DataFrame, name: str, param: str) -> tuple[Column, StructField]:
    """Return the column `name` and its field: in any letter case, in backticks, or as struct.field.

    `param` is the Param to name in an error message.
    """
    path = _require_field_path(frame, name, param)
    return F.col(".".join(quote_name(field.name) for field in path)), path[-1]


def _require_field_path(frame: DataFrame, name: str, param: str) -> list[StructField]:
    if not (path := _find_field_path(frame.schema, name)):
        column_list = ", ".join(frame.columns[:12]) + (", …" if len(frame.columns) > 12 else "")
        raise InputError(f"There is no column '{name}'. Set {param} to one of: {column_list}.")
    return path


def has_column(frame: DataFrame, name: str) -> bool:
    return bool(_find_field_path(frame.schema, name))


def _find_field_path(schema: StructType, name: str) -> list[StructField]:
    """Return the fields of `schema` from the top level down to the column `name`, or [] if there is none."""
    exact_matches = [field for field in schema if name in (field.name, quote_name(field.name))]
    case_insensitive = [
        field for field in schema if name.lower() in (field.name.lower(), quote_name(field.name).lower())
    ]
    if len(matches := exact_matches or case_insensitive) > 1:
        raise InputError(f"{len(matches)} columns are named '{name}'. Rename or drop all but one.")
    if matches or "." not in name:
        return matches
    struct_name, _, field_path = name.partition(".")
    outer = _find_field_path(schema, struct_name)
    if (
        outer
        and isinstance(outer[0].dataType, StructType)
        and (inner := _find_field_path(outer[0].dataType, field_path))
    ):
        return outer + inner
    return []


def select_numeric(frame: DataFrame, name: str, param: str) -> Column:
    """Return the numeric or boolean column `name` as doubles."""
    column, field = find_column(frame, name, param)
    if not isinstance(field.dataType, NumericType | BooleanType | NullType):
        raise InputError(
            f"Column '{name}' ({param}) is {field.dataType.simpleString()}, not numeric. "
            'Cast it, or index text classes with StringIndexer(handleInvalid="keep").'
        )
    return column.cast("double")


def select_flag(frame: DataFrame, name: str | None, param: str) -> Column:
    """Return the boolean column `name`, with false for nulls. It is all false if `name` is None."""
    if name is None:
        return F.lit(False)
    column, field = find_column(frame, name, param)
    if not isinstance(field.dataType, BooleanType):
        raise InputError(f"Column '{name}' ({param}) is {field.dataType.simpleString()}. Cast it to boolean.")
    return F.coalesce(column, F.lit(False))


def select_label(frame: DataFrame, label_col: str, unlabeled_col: str | None = None) -> Column:
    """Return the label as a double that is null on every unlabeled row."""
    value = select_numeric(frame, label_col, "labelCol")
    has_label = ~F.isnan(value)
    if UNKNOWN in (names := _get_nominal_values(frame, label_col)):
        has_label &= value != names.index(UNKNOWN)
    if label_col.startswith(ONE_VS_REST_LABEL) and frame.columns[0] != label_col:
        # `OneVsRest` converts missing labels to 0.0, but retains the original label as the first column.
        has_label &= select_label(frame, frame.columns[0]).isNotNull()
    if unlabeled_col is not None:
        has_label = ~select_flag(frame, unlabeled_col, "unlabeledCol") & has_label
    return F.when(has_label, value)


def select_group_key(frame: DataFrame, name: str, param: str) -> Column:
    """Return a 64-bit hash of column `name`, of any type. It is `NO_GROUP` for null, NaN and blank text."""
    column, field = find_column(frame, name, param)
    if field.dataType.simpleString() in ("float", "double"):
        column = F.nanvl(column, F.lit(None))
    elif field.dataType.typeName() == "string":
        column = F.when(F.trim(column) != "", column)
    column = cast_to_hashable(column, field.dataType)
    return F.when(column.isNotNull(), F.xxhash64(column)).otherwise(NO_GROUP)


def cast_to_hashable(column: Column, data_type: DataType) -> Column:
    """Return `column`, as a string if `data_type` contains a map or a variant, which Spark cannot hash."""
    type_name = data_type.simpleString()
    return column.cast("string") if "map<" in type_name or "variant" in type_name else column


def get_class_names(frame: DataFrame, label_col: str) -> list[str]:
    """Return the class names in the metadata of `label_col`, if any."""
    return [name for name in _get_nominal_values(frame, label_col) if name != UNKNOWN]


def _get_nominal_values(frame: DataFrame, label_col: str) -> list[str]:
    return list(
        _require_field_path(frame, label_col, "labelCol")[-1].metadata.get("ml_attr", {}).get("vals", [])
    )


def require_new_column(frame: DataFrame, name: str, param: str) -> None:
    """Raise `InputError` if the output column `name` already exists."""
    if name.lower() in (column.lower() for column in frame.columns):
        raise InputError(f"Column '{name}' already exists. Drop it, or set {param} to another name.")

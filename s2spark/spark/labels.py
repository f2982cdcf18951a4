"""Prepare labels for MLlib's stages, which do not support unlabeled rows."""

from __future__ import annotations

from pyspark.sql import DataFrame

from s2spark.exceptions import InputError
from s2spark.spark.columns import find_column, get_class_names, select_label


def normalize_labels(frame: DataFrame, label_col: str, unlabeled_col: str | None) -> DataFrame:
    """Return `frame` with a label of doubles that is null on every unlabeled row.

    The class `__unknown` is removed from the metadata, or Spark's classifiers would count it as a class.
    """
    field = find_column(frame, label_col, "labelCol")[1]
    metadata = dict(field.metadata)
    if class_names := get_class_names(frame, label_col):
        metadata["ml_attr"] = {**metadata["ml_attr"], "vals": class_names}
    # A label nested in a struct is written to a new top-level column named `label_col`.
    name = field.name if field in frame.schema.fields else label_col
    return frame.withColumn(
        name, select_label(frame, label_col, unlabeled_col).alias(name, metadata=metadata)
    )


def select_labeled_rows(frame: DataFrame, label_col: str, unlabeled_col: str | None) -> DataFrame:
    """Return the labeled rows of `frame`, with the label column as `normalize_labels` gives it."""
    has_label = select_label(frame, label_col, unlabeled_col).isNotNull()
    return normalize_labels(frame.where(has_label), label_col, None)


def create_no_labels_error(label_col: str) -> InputError:
    return InputError(f"No row has a label in column '{label_col}'. Check labelCol and unlabeledCol.")


def create_infinite_labels_error(label_col: str, row_count: int) -> InputError:
    return InputError(
        f"Column '{label_col}' is infinite in {row_count} rows. Drop those rows, or set their label to null."
    )

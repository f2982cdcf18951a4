"""Infer the task from the label column, validate its values, and encode them."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s2spark.core.arrays import Array
from s2spark.exceptions import InputError, format_name_list
from s2spark.table.categories import count_categories, find_near_duplicates
from s2spark.table.column_profile import MAX_DISTINCT_STRINGS, ColumnProfile
from s2spark.table.number_inference import is_censored
from s2spark.table.parsing import Notation, find_category_indices, normalize_name, normalize_text
from s2spark.table.profiling import TableProfile, require_no_sentinel
from s2spark.table.source import Batches


def resolve_tasks(args: Namespace) -> list[str | None]:
    """Return the task that the options set for each of `args.labels`, or None if it is inferred from the values."""
    named_tasks = {normalize_name(label): task for label, task in args.tasks}
    labels = [normalize_name(label) for label in args.labels]
    if unknown := [label for label, _ in args.tasks if label and normalize_name(label) not in labels]:
        raise InputError(f"--task names {unknown[0]!r}, which is not one of --label. Correct its name.")
    default_task = named_tasks.get("")
    if not default_task and args.exposure and "count" not in named_tasks.values():
        default_task = "count"
    elif not default_task and args.balance and len(labels) == 1:
        default_task = "classification"
    tasks = [named_tasks.get(label, default_task) for label in labels]
    if args.exposure and "count" not in tasks:
        raise InputError("--exposure applies only to Poisson regression. Remove it, or pass --task count.")
    if args.balance and not {None, "classification"}.intersection(tasks):
        raise create_balance_error()
    return tasks


def create_balance_error() -> InputError:
    return InputError("--balance applies only to classification. Remove it, or pass --task classification.")


def infer_classes(
    profiles: Sequence[TableProfile], label: str, task: str | None, allow_sentinels: bool
) -> list[Any]:
    """Return the classes, typed as predictions should be (boolean, numeric or string), or [] for regression."""
    profiles = [profile.select_label(label) for profile in profiles if profile.count_labels(label)]
    classes: list[Any] = list(
        count_categories(sum((profile.label_counts for profile in profiles), Counter()))
    )
    is_regression = task in ("regression", "count")
    for profile in profiles:
        if task == "count":
            profile.require_non_negative(label, "a count", may_be_zero=True)
        elif not is_regression:
            _require_unmixed_label(profile, label)
    if is_regression or any(profile.has_numeric_values(label) for profile in profiles):
        classes = list_numeric_labels(profiles, label)
        if not allow_sentinels:
            require_no_sentinel(
                label, sum((profile.labeled[label] for profile in profiles), ColumnProfile()), is_label=True
            )
        if task is None:
            require_no_unlabeled_sentinel(classes, label, "--task")
        if is_regression or (task is None and not (len(classes) == 2 and isinstance(classes[0], int))):
            return []
    elif task is None and len(classes) > 2 and (near_duplicates := find_near_duplicates(classes)):
        raise InputError(
            f"The label {label!r} has {format_name_list(near_duplicates)}. "
            "Use one spelling, or pass --task classification to keep them as separate classes."
        )
    if len(classes) == 1:
        raise InputError(
            f"The label {label!r} has only the class {classes[0]!r}. Add rows of a second class."
        )
    labeled_count = sum(profile.labeled_count for profile in profiles)
    has_explicit_task = task and not isinstance(classes[0], float)
    if len(classes) > min(
        MAX_DISTINCT_STRINGS, labeled_count if has_explicit_task else max(2, labeled_count / 2)
    ):
        raise InputError(
            f"The label {label!r} has too many different values for classes: "
            f"{format_name_list(classes)}. "
            "Check --label and --task, write a regression label as plain numbers, or merge the rare classes."
        )
    is_boolean = profiles[0].table.find_fields([label])[0].type_name == "boolean"
    return [False, True] if is_boolean else classes


def order_binary_classes(
    classes: Mapping[str, list[Any]], positive_names: Sequence[str]
) -> dict[str, list[Any]]:
    """Return each label's `classes`, with the class in `positive_names` as the second of two."""
    ordered_classes, positive_keys = (
        dict(classes),
        {normalize_text(name.strip()): name for name in positive_names},
    )
    binary_keys = {
        label: [normalize_text(str(value)) for value in values]
        for label, values in classes.items()
        if len(values) == 2
    }
    if positive_keys and not binary_keys:
        raise InputError("--positive-class applies only to a label with two classes. Remove it.")
    for key, name in positive_keys.items():
        if not any(key in keys for keys in binary_keys.values()):
            known_classes = [value for label in binary_keys for value in classes[label]]
            raise InputError(
                f"--positive-class must be one of {format_name_list(known_classes)}; got {name!r}."
            )
    for label, (first_key, second_key) in binary_keys.items():
        if first_key in positive_keys and second_key in positive_keys:
            raise InputError(f"--positive-class names both classes of {label!r}. Name only one.")
        if first_key in positive_keys:
            ordered_classes[label] = classes[label][::-1]
    return ordered_classes


def list_numeric_labels(profiles: Sequence[TableProfile], label: str) -> list[Any]:
    """Return the sorted distinct values of a numeric label, as integers if none has a fraction."""
    for profile in profiles:
        profile.require_numeric(label)
    numeric_values = {
        profile.table.notation.parse_number(text) for profile in profiles for text in profile.label_counts
    }
    return sorted(
        numeric_values
        if any(profile[label].non_integer_count for profile in profiles)
        else map(int, numeric_values)
    )


def require_known_labels(profile: TableProfile, label: str, classes: list[object]) -> None:
    """Raise `InputError` if column `label` has a value that is not one of `classes` or, without classes, a number."""
    table = profile.table
    if not classes:
        profile.require_numeric(label)
        return
    notation, name = table.notation, table.find_column(label)

    def find_unknown_label(batches: Batches) -> list[object]:
        unknown: list[object] = []
        for batch in batches:
            indices = np.flatnonzero(encode_labels(batch[name], name, notation, classes) < 0)
            unknown = unknown or batch[name].take(indices[:1]).to_pylist()
        return unknown

    if unknown_labels := table.source.aggregate(find_unknown_label, [name]):
        raise InputError(
            f"Column {label!r} of {table} has {unknown_labels[0]!r}, but the model's classes are "
            f"{format_name_list(classes)}. "
            "Remove those labels, or train again with that class."
        )


def require_no_unlabeled_sentinel(numeric_values: list[Any], label: str, option: str) -> None:
    """Raise `InputError` if the distinct `numeric_values` are −1, 0 and 1, where −1 may denote an unlabeled row."""
    if numeric_values == [-1, 0, 1]:
        raise InputError(
            f"The label {label!r} has only -1, 0 and 1. If -1 marks the unlabeled rows, pass "
            f"--missing {f'{label}=-1'!r}. If it is a valid label, pass {option}."
        )


def _require_unmixed_label(profile: TableProfile, label: str) -> None:
    """Raise `InputError` if column `label` has mostly strings, but also numeric values."""
    numeric_values = [
        text for text, _ in profile.label_counts.most_common() if text not in profile[label].string_counts
    ]
    if numeric_values and profile[label].numeric_count and profile.is_mostly_text(label):
        # More than 2 distinct numeric values, or any censored value, indicates a numeric label.
        if len(numeric_values) > 2 or any(map(is_censored, profile.count_non_numeric(label))):
            profile.require_numeric(label)
        raise InputError(
            f"The label {label!r} of {profile.table} is mostly text, but has {format_name_list(numeric_values, 3)}. "
            "Write each class as text, "
            f"or pass --missing {f'{label}={numeric_values[0]}'!r} to read it as empty."
        )


def encode_labels(values: pa.Array, name: str, notation: Notation, classes: Sequence[Any] = ()) -> Array:
    """Return the numbers of column `name` or, given `classes`, their indices. Missing is NaN, and unknown is −1."""
    if not classes:
        return notation.parse_numbers(values, name)
    if isinstance(classes[0], str | bool):
        indices = find_category_indices(values, list(map(str, classes)))
    else:
        if values.type == pa.float32():  # cast via string, so that float32 0.1 matches the class 0.1
            values = values.cast(pa.string()).cast(pa.float64())
        # Adding 0.0 converts -0.0 to 0.0.
        numeric_values = pa.array(notation.parse_numbers(values, name) + 0.0)
        indices = pc.index_in(numeric_values, pa.array(map(float, classes))).fill_null(-1).to_numpy()
    return np.where(notation.find_missing(values, name), np.nan, indices)

"""Locate a saved pipeline, and validate a table against the columns that it reads, with or without Spark."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from s2spark.cli.imputation_notes import print_imputation_counts, print_sentinel_values
from s2spark.exceptions import InputError
from s2spark.model.rows import Rows
from s2spark.persistence.filesystem import LocalFileSystem, get_file_system, resolve_path
from s2spark.persistence.reading import LocalStorage, Storage
from s2spark.table.decoder import ENCODER_NOVELTY
from s2spark.table.encoder import EncoderStep
from s2spark.table.parsing import match_names
from s2spark.table.profiling import TableProfile, profile_table
from s2spark.table.source import Batches, Table

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def locate_model(spark: SparkSession | None, location: str) -> tuple[Storage, str]:
    """Return the storage and the absolute path or URI of the pipeline at `location`, or raise `InputError`.

    A local path is read without Spark, which would run several jobs for each stage.
    """
    path, file_system = resolve_path(spark, location), get_file_system(spark, location)
    if file_system and not file_system.exists(f"{path}/stages"):
        raise InputError(f"There is no model at '{location}'. Pass the directory that s2spark train wrote.")
    if spark is None or isinstance(file_system, LocalFileSystem):
        return LocalStorage(), path
    from s2spark.persistence.storage import SparkStorage  # deferred: imports PySpark

    return SparkStorage(spark), path


def create_missing_summaries_error(purpose: str) -> InputError:
    return InputError(f"The model lacks the summaries that {purpose} needs. Refit it with s2spark train.")


def create_foreign_pipeline_error(location: str) -> InputError:
    return InputError(f"s2spark train did not write '{location}'. Use it with PipelineModel.load in Python.")


def select_ranges(encoder: EncoderStep, table: Table, args: Namespace) -> dict[str, list[float]]:
    """Return the ranges of `encoder`, without those of the columns that `--numeric` names."""
    unbounded_columns = match_names(encoder.columns, table.match_columns(args.numeric))
    return {name: list(bounds) for name, bounds in encoder.ranges.items() if name not in unbounded_columns}


def profile_inputs(encoder: EncoderStep, table: Table, labels: Sequence[str] = ()) -> TableProfile:
    """Return the profile of the features, exposure and `labels` of `table`, after validating the exposure."""
    exposure = table.filter_present(encoder.exposure_cols)
    names = [*encoder.columns, *exposure, *labels]
    profile = profile_table(table, names, list(encoder.shares), labels, dict.fromkeys(names, True))
    for name in exposure:
        profile.require_non_negative(name, "an exposure")
    return profile


def validate_features(
    encoder: EncoderStep, profiles: Sequence[TableProfile], numeric_labels: Sequence[str] = ()
) -> None:
    """Raise on invalid feature values in `profiles`, and print the sentinel values and the imputation counts."""
    empty_row_count = 0
    for profile in profiles:
        for name in encoder.means:
            profile.require_numeric(name)
        names = [*encoder.means, *encoder.exposure_cols, *numeric_labels]
        profile.require_same_units([name for name in names if name in profile.labeled], encoder.notation)
        print_sentinel_values(encoder, profile)
        if encoder.columns and all(profile[name].numeric_count < profile.row_count for name in encoder.means):
            empty_row_count += _count_empty_rows(encoder, profile.table)
    print_imputation_counts(encoder, profiles, empty_row_count)


def _count_empty_rows(encoder: EncoderStep, table: Table) -> int:
    """Return the number of rows in which every feature column is missing."""
    # Empty category frequencies prevent `EncoderStep` from building one-hot features.
    frequencies: dict[str, dict[str, float]] = {name: {} for name in encoder.shares}
    novelty_encoder = EncoderStep(
        encoder.means, frequencies, notation=table.notation, novelty_col=ENCODER_NOVELTY
    )

    def count_empty_rows(batches: Batches) -> int:
        empty_count = 0
        for batch in batches:
            novelty_encoder.apply(rows := Rows(batch))
            empty_count += int(np.isinf(rows.outputs[ENCODER_NOVELTY]).sum())
        return empty_count

    return table.source.aggregate(count_empty_rows, table.find_columns(encoder.columns))

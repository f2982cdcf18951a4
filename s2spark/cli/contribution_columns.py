"""The columns that `s2spark score --contributions` adds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from s2spark.inference import EncoderStep, ModelStep
from s2spark.model.contributions import find_largest_contributions
from s2spark.model.rows import Rows
from s2spark.table.decoder import PREDICTION

CONTRIBUTIONS = "s2spark_contributions"


@dataclass(frozen=True)
class ContributionColumns:
    """The step that replaces the vector `CONTRIBUTIONS` by each row's largest contributions, with their columns."""

    prefix: str
    feature_columns: Sequence[str]  # the input column of each feature
    top_count: int  # the number of contributions that are written by name

    @classmethod
    def from_steps(
        cls, encoder: EncoderStep, model: ModelStep, prefix: str, top_count: int
    ) -> ContributionColumns:
        """Return the step for `top_count` columns, or all if there are fewer. Preprocessing keeps a feature's index."""
        feature_columns = [
            *encoder.means,
            *(name for name, frequencies in encoder.shares.items() for _ in frequencies),
        ]
        if not feature_columns:
            feature_columns = [name or f"feature {index}" for index, name in enumerate(model.feature_names)]
        return cls(prefix, feature_columns, min(top_count, len(set(feature_columns))))

    @property
    def output_types(self) -> dict[str, pa.DataType]:
        """The type of each added column, in order."""
        types = {}
        for rank in range(1, self.top_count + 1):
            types[f"{self.prefix}_feature_{rank}"] = pa.string()
            types[f"{self.prefix}_contribution_{rank}"] = pa.float64()
        return types | {f"{self.prefix}_contribution_others": pa.float64()}

    def apply(self, rows: Rows) -> None:
        contributions = rows.outputs.pop(CONTRIBUTIONS).matrix
        # Rows with a NaN prediction, including rows with a missing exposure, get NaN contributions.
        contributions[np.isnan(rows.outputs[PREDICTION])] = np.nan
        largest = find_largest_contributions(contributions, self.feature_columns, self.top_count)
        columns = []
        for names, values in zip(largest.names.T, largest.values.T, strict=True):
            columns += [pa.array(names, pa.string()), values]
        rows.outputs |= dict(zip(self.output_types, [*columns, largest.remainder], strict=True))

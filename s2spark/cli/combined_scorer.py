"""Score batches for one label or several, from features that are computed once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s2spark.cli.table_scorer import TableScorer
from s2spark.model.column_values import to_arrow
from s2spark.model.rows import Rows

_MAX_SLICE_VALUES = 2**21  # limits memory, because one-hot encoding can greatly expand a batch


@dataclass(frozen=True)
class CombinedScorer:
    """The scorer of each label. All have the same encoder, preprocessors and domains."""

    scorers: Sequence[TableScorer]

    @property
    def first_scorer(self) -> TableScorer:
        return self.scorers[0]

    @property
    def output_types(self) -> dict[str, pa.DataType]:
        """The type of each added column, in order."""
        return {name: data_type for scorer in self.scorers for name, data_type in scorer.output_types.items()}

    @property
    def prediction_cols(self) -> list[str]:
        return [scorer.decoder.prediction_col for scorer in self.scorers]

    @property
    def novelty_cols(self) -> list[str]:
        return [scorer.novelty_col for scorer in self.scorers if scorer.novelty_col]

    def replace_domain_col(self, name: str) -> CombinedScorer:
        return CombinedScorer(
            [replace(scorer, model=replace(scorer.model, domain_col=name)) for scorer in self.scorers]
        )

    def score_batch(self, batch: pa.RecordBatch) -> list[pa.Array]:
        """Return the columns of `output_types` for the rows of `batch`."""
        contributions = self.first_scorer.contributions
        feature_names = (
            contributions.feature_columns if contributions else self.first_scorer.encoder.feature_names
        )
        slice_size = max(1, _MAX_SLICE_VALUES // max(1, len(feature_names)))
        slices = []
        for start in range(0, max(1, len(batch)), slice_size):
            with np.errstate(over="ignore", invalid="ignore"):
                self.apply(rows := Rows(batch.slice(start, slice_size)))
            slices.append([to_arrow(rows.outputs[name]) for name in self.output_types])
        return [pa.concat_arrays(chunks) for chunks in zip(*slices, strict=True)]

    def build_row_masks(self, outputs: Sequence[pa.Array]) -> dict[str, pa.Array]:
        """Return a row mask for each key of `ScoreCounts`, true if it applies to any label in `outputs`."""
        columns = dict(zip(self.output_types, outputs, strict=True))
        all_false = pa.repeat(False, len(outputs[0]))
        return {
            "unscored": reduce(pc.or_, (columns[name].is_null() for name in self.prediction_cols)),
            "flagged": reduce(
                pc.or_kleene, (pc.greater(columns[name], 1) for name in self.novelty_cols), all_false
            ),
        }

    def apply(self, rows: Rows) -> None:
        """Set the outputs of `rows` to the columns of `output_types`."""
        encoder_novelty = self.first_scorer.add_features(rows)
        features = rows.outputs
        outputs: dict[str, Any] = {}
        for scorer in self.scorers:
            rows.outputs = dict(features)
            scorer.add_outputs(rows, encoder_novelty)
            outputs |= {name: rows.outputs[name] for name in scorer.output_types}
        rows.outputs = outputs

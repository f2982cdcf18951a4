"""Dense rows quantized to 16 bits: small enough for the driver, and accurate enough for a warm start."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.data.blocks import Block, compute_column_extremes, stack_blocks, to_dense

QUANTIZED_DTYPE = np.dtype(np.uint16)


@dataclass(frozen=True)
class QuantizedBlock:
    """Rows whose features are approximately `minima` + `step` · `codes.features`."""

    codes: Block
    minima: Array
    step: Array

    @classmethod
    def from_block(cls, block: Block) -> QuantizedBlock:
        features = to_dense(block.features)
        minima, maxima = compute_column_extremes(features)
        step = np.maximum((maxima - minima) / np.iinfo(QUANTIZED_DTYPE).max, np.finfo(float).tiny)
        shifted = features - (minima - step / 2)
        codes = np.multiply(shifted, 1 / step, out=np.empty(shifted.shape, QUANTIZED_DTYPE), casting="unsafe")
        return cls(replace(block, features=codes), minima, step)

    def standardize_features(self, columns: Array, origin: Array, scale: Array) -> QuantizedBlock:
        return QuantizedBlock(
            self.codes.select_features(columns),
            (self.minima[columns] - origin) / scale,
            self.step[columns] / scale,
        )


def dequantize_blocks(chunks: Sequence[QuantizedBlock]) -> Block:
    """Return the rows of `chunks` as one single-precision block."""
    block = stack_blocks([chunk.codes.select_features(np.arange(0)) for chunk in chunks])
    features = np.empty((len(block), chunks[0].codes.feature_count), np.float32)
    end_indices = np.cumsum([len(chunk.codes) for chunk in chunks])
    for chunk, output in zip(chunks, np.split(features, end_indices[:-1]), strict=True):
        step = chunk.step.astype(np.float32)
        np.multiply(chunk.codes.features, step, out=output)
        output += chunk.minima.astype(np.float32)
    return replace(block, features=features)

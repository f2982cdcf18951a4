"""The saved keys of an importance weight function. They are part of the saved format, and must not change."""

from __future__ import annotations

from s2spark.core.importance import CountedRatio, LogisticRatio, WeightFunction
from s2spark.model.serialization import Codec, State


def _encode_weight_function(weights: WeightFunction) -> State:
    """Return the saved state of `weights`."""
    ratio = weights.ratio
    saved_ratio: State
    if isinstance(ratio, CountedRatio):
        saved_ratio = {"hashes": ratio.hashes, "logarithms": ratio.log_ratios}
    else:
        saved_ratio = {
            "columns": ratio.columns,
            "centre": ratio.center,
            "coefficients": ratio.coefficients,
            "intercept": ratio.intercept,
        }
    return {
        "ratio": saved_ratio,
        "power": weights.power,
        "log_ceiling": weights.max_log_ratio,
        "scale": weights.scale,
    }


def _decode_weight_function(state: State) -> WeightFunction:
    """Return the weight function that `_encode_weight_function` saved as `state`."""
    saved = state["ratio"]
    ratio = (
        CountedRatio(saved["hashes"], saved["logarithms"])
        if "hashes" in saved
        else LogisticRatio(saved["columns"], saved["centre"], saved["coefficients"], saved["intercept"])
    )
    return WeightFunction(ratio, state["power"], state["log_ceiling"], state["scale"])


WEIGHT_FUNCTION = Codec(_encode_weight_function, _decode_weight_function)

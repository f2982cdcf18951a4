"""The effective sample size of weighted rows."""

from __future__ import annotations

import numpy as np
from scipy import optimize

from s2spark.core.arrays import Array


def find_tempering_power(
    log_weights: Array, min_effective_size: float, frequencies: Array | float = 1.0
) -> float:
    """Return the largest power up to 1 of the weights that keeps their effective size at `min_effective_size`."""

    def compute_surplus(power: float) -> float:
        """Return the effective size minus its minimum, which decreases as `power` grows."""
        weights = np.exp(power * (log_weights - log_weights.max()))
        return (
            compute_effective_size((frequencies * weights).sum(), (frequencies * weights**2).sum())
            - min_effective_size
        )

    return 1.0 if compute_surplus(1.0) >= 0 else optimize.brentq(compute_surplus, 0, 1)


def compute_effective_size(weight_sum: float, square_sum: float) -> float:
    """Return the effective sample size from the sum of the weights and the sum of their squares."""
    return float(weight_sum**2 / square_sum)

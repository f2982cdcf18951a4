"""The beta-binomial distribution, of a count whose rate was itself estimated from a sample.

`scipy.stats` has it too, but its import would slow down every worker.
"""

from __future__ import annotations

import numpy as np
from scipy import special


def compute_upper_tail(min_successes: int, trial_count: int, alpha: float, beta: float) -> float:
    """Return the probability of at least `min_successes`, if the rate follows Beta(`alpha`, `beta`)."""
    successes = np.arange(min_successes, trial_count + 1)
    failures = trial_count - successes
    log_terms = special.betaln(successes + alpha, failures + beta)
    log_terms -= special.betaln(successes + 1, failures + 1)
    return float(np.exp(log_terms - special.betaln(alpha, beta)).sum() / (trial_count + 1))

"""Reproduce Schuurmans and Southey's polynomial experiment with s2spark's distances and rules, without Spark.

    python benchmarks/paper.py [--trials 1000] [--seed 0]

Each trial draws t labeled points and 200 unlabeled ones, x ~ U(0, 1) and y = f(x) + N(0, 0.05²), and fits
polynomials of degree 0 to t − 2. A rule's ratio is the true error of its choice over that of the best degree.
"""

import argparse

import numpy as np
from numpy.polynomial.legendre import legvander
from threadpoolctl import threadpool_limits

from s2spark.core.model_selection import tri_adj
from s2spark.core.model_selection.distances import PairSums, split_errors_and_distances, sum_labeled_distances

NOISE_STD, UNLABELED_COUNT = 0.05, 200
PERCENTILES = [25, 50, 75, 95]
GRID = (np.arange(2000) + 0.5) / 2000  # the x values at which the true error is evaluated

TARGETS = {
    "step(x ≥ 0.5)": lambda x: (x >= 0.5).astype(float),
    "sin²(2πx)": lambda x: np.sin(2 * np.pi * x) ** 2,
    "sin(1/x)": lambda x: np.sin(1 / x),
    "T₅(2x − 1)": lambda x: np.cos(5 * np.arccos(2 * x - 1)),  # the Chebyshev polynomial of degree five
}

PUBLISHED = {
    ("step(x ≥ 0.5)", 20): {"TRI": [1.00, 1.06, 1.17, 1.44], "ADJ": [1.02, 1.12, 1.24, 1.54]},
    ("step(x ≥ 0.5)", 30): {"TRI": [1.00, 1.08, 1.19, 1.45], "ADJ": [1.06, 1.14, 1.25, 1.51]},
    ("sin²(2πx)", 20): {"TRI": [2.04, 3.11, 3.87, 5.11], "ADJ": [1.02, 1.32, 1.83, 3.94]},
    ("sin²(2πx)", 30): {"TRI": [1.50, 3.51, 4.15, 5.51], "ADJ": [1.01, 1.27, 1.60, 3.02]},
}


def compute_srm_factor(p, t):
    denominator = 1 - np.sqrt(p - p * np.log(p) + np.log(t) / (2 * t))
    return np.divide(1, denominator, out=np.full_like(denominator, np.inf), where=denominator > 0)


# Maps each penalty rule to its multiplier of the training MSE, for t rows and p = coefficient count / t. GCV,
# AIC and BIC follow R's BOSSreg::calc.ic, FPE follows olsrr::ols_fpe, and SRM follows Octave's csaps_sel. RIC
# replaces the AIC penalty of 2 per coefficient with 2 log(candidate term count).
PENALTIES = {
    "GCV": lambda p, t: (1 - p) ** -2,
    "AIC": lambda p, t: np.exp(2 * p),
    "BIC": lambda p, t: np.exp(np.log(t) * p),
    "FPE": lambda p, t: (1 + p) / (1 - p),
    "RIC": lambda p, t: np.exp(2 * np.log(t - 1) * p),
    "SRM": compute_srm_factor,
}


def build_basis(x, size):
    return legvander(2 * x - 1, size - 1)


def fit_nested_models(features, y):
    """Return a matrix whose column k has the least-squares coefficients of k + 1 features, zero-padded."""
    q, r = np.linalg.qr(features)
    return np.cumsum(np.linalg.inv(r) * (q.T @ y), axis=1)


def cross_validate(features, y):
    """Return the ten-fold squared error, for the degrees that a training fold determines."""
    folds = np.arange(len(y)) % 10
    features = features[:, : len(y) - np.bincount(folds).max()]
    residuals = [
        features[folds == k] @ fit_nested_models(features[folds != k], y[folds != k]) - y[folds == k, None]
        for k in range(10)
    ]
    return np.mean(np.vstack(residuals) ** 2, axis=0)


def select_degrees(features, y, coefficients, unlabeled_features):
    """Return the degree that each rule chooses."""
    errors, labeled = split_errors_and_distances(sum_labeled_distances(features @ coefficients, y, "rmse"))
    unlabeled = PairSums.from_predictions(unlabeled_features @ coefficients, "rmse").compute_distances()
    t = len(y)
    return {
        **{
            method.upper(): tri_adj.choose_hypothesis(method, errors, unlabeled, labeled)
            for method in ("tri", "adj")
        },
        "CV": np.argmin(cross_validate(features, y)),
        **{name: np.argmin(errors**2 * factor(np.arange(1, t) / t, t)) for name, factor in PENALTIES.items()},
    }


def compute_percentiles(target, t, trials, seed):
    """Return the PERCENTILES of each rule's error ratio."""
    rng, f = np.random.default_rng(seed), TARGETS[target]
    grid_features, truth, ratios = build_basis(GRID, t - 1), f(GRID)[:, None], []
    with threadpool_limits(1):
        for _ in range(trials):
            x = rng.random(t)
            features, y = build_basis(x, t - 1), f(x) + NOISE_STD * rng.normal(size=t)
            coefficients = fit_nested_models(features, y)
            true_errors = np.sqrt(np.mean((grid_features @ coefficients - truth) ** 2, axis=0) + NOISE_STD**2)
            chosen = select_degrees(
                features, y, coefficients, build_basis(rng.random(UNLABELED_COUNT), t - 1)
            )
            ratios.append(true_errors[list(chosen.values())] / true_errors.min())
    return dict(zip(chosen, np.percentile(ratios, PERCENTILES, axis=0).T, strict=True))


def format_percentiles(values):
    return " / ".join(f"{value:.2f}" if value < 100 else f"{value:.0e}" for value in values)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    deviations = []
    for target in TARGETS:
        for t in (20, 30):
            print(f"\n{target}, t = {t}: percentiles {' / '.join(map(str, PERCENTILES))}")
            for rule, values in compute_percentiles(target, t, options.trials, options.seed).items():
                line = f"  {rule:4} {format_percentiles(values):32}"
                if published := PUBLISHED.get((target, t), {}).get(rule):
                    deviations.append(np.abs(values / published - 1).max())
                    line += f"published {format_percentiles(published)}, at most {deviations[-1]:.0%} apart"
                print(line.rstrip())
    print(f"\nThe largest deviation from a published value is {max(deviations):.1%}.")


if __name__ == "__main__":
    main()

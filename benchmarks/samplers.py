"""Compare Bayesian optimization with random search at equal candidate counts. It requires the bayes extra.

    python benchmarks/samplers.py [--seeds 24] [--counts 20 60]

Each task has 100 labeled and 100 unlabeled rows of 30 correlated features, 5 of them informative. The selector is "cv".
The values are mean losses over the seeds, as ratios to those of 200 random candidates.
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd

from s2spark.core.data.training import TrainingData
from s2spark.core.fitting.fitter import Fitter
from s2spark.core.model_selection.grid import PenaltyScales
from s2spark.core.model_selection.samplers import sample_ratios
from s2spark.core.model_selection.search import Search
from s2spark.core.objective.families import Binomial, Poisson
from s2spark.core.objective.settings import Candidates, Settings

REFERENCE = ("random", 200)


def simulate_task(family, seed, row_count=5200):
    random = np.random.default_rng(seed)
    rows = (
        random.normal(size=(row_count, 30))
        + random.normal(size=(row_count, 3)) @ random.normal(size=(3, 30)) / 2
    )
    signal = rows[:, :5] @ random.normal(size=5)
    signal /= signal.std()
    labels = (
        random.random(row_count) < family.compute_mean(2 * signal)
        if family.has_classes
        else random.poisson(np.exp(1 + signal / 2))
    )
    return rows, 1.0 * labels


def compute_losses(family, seed, sampler, candidate_count):
    """Return the chosen candidate's cross-validated loss, and its loss on 5,000 new rows."""
    rows, labels = simulate_task(family, seed)
    data = TrainingData.from_arrays(rows[:100], labels[:100], rows[100:200]).assign_folds(
        5, seed, family.has_classes
    )
    scales = PenaltyScales.from_data(data, family, Settings())

    def build_candidates(ratios):
        return Candidates.from_penalties(Settings(), scales.scale_ratios(ratios, Settings(), {}))

    random_candidates = build_candidates(sample_ratios(candidate_count, seed))
    search = Search(Fitter.from_data(data, family, random_candidates), "cv")
    if sampler == "bayes":
        search.run_bayesian_search(build_candidates, candidate_count, seed)
    else:
        search.evaluate_candidates(random_candidates)
    cv_result, choice = search.finish()
    fit = cv_result.fits.take(choice.index)
    test_loss = family.evaluate(labels[200:], rows[200:] @ fit.coefficients[0] + fit.intercepts)[0].mean()
    return {"cross-validated": choice.scores["cvLoss"][choice.index], "new rows": test_loss}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=24)
    parser.add_argument("--counts", type=int, nargs="+", default=[20, 60])
    args = parser.parse_args()
    seeds, runs = range(args.seeds), [*product(("random", "bayes"), args.counts), REFERENCE]
    for family in (Binomial(), Poisson()):
        table = pd.DataFrame(
            {run: pd.DataFrame([compute_losses(family, seed, *run) for seed in seeds]).mean() for run in runs}
        )
        print(type(family).__name__, table.div(table[REFERENCE], axis=0).round(3), sep="\n", flush=True)


if __name__ == "__main__":
    main()

"""Simulators of several feature distributions, and the source statistics of a model fitted on them."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from s2spark.core.adaptation import Source, adapt
from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.data.blocks import Block
from s2spark.core.data.moments import Moments
from s2spark.core.data.training import TrainingData
from s2spark.core.diagnostics.active_learning import ActiveLearner
from s2spark.core.diagnostics.drift import DriftDetector
from s2spark.core.diagnostics.profile import Reference
from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.core.model_selection.search import run_search
from s2spark.core.objective.families import Gaussian
from s2spark.core.objective.settings import Candidates, Penalties, Settings

PEAKS = np.exp(-((np.linspace(0, 1, 60) - np.linspace(0.1, 0.9, 6)[:, None]) ** 2) / 0.02)


def simulate_spectra(random, count):
    return 1 + random.uniform(size=(count, 6)) @ PEAKS + random.normal(size=(count, 60)) / 100


def simulate_replicates(random, count):
    """Return `count` spectra, with three replicates of each sample."""
    samples = np.repeat(simulate_spectra(random, -(-count // 3)), 3, axis=0)[:count]
    return samples + random.normal(size=samples.shape) / 300


def simulate_categories(random, count):
    indicators = [np.eye(size)[np.minimum(random.zipf(1.7, count), size) - 1] for size in (2, 5, 20)]
    return np.hstack([*indicators, random.normal(size=(count, 1))])


def simulate_text(random, count):
    row_indices = np.repeat(np.arange(count), random.geometric(0.05, count) + 3)
    token_indices = (random.zipf(1.3, len(row_indices)) - 1) % 2000
    return sparse.csr_array((np.ones(len(row_indices)), (row_indices, token_indices)), (count, 2000))


SIMULATORS = {
    "one feature": lambda random, count: random.normal(size=(count, 1)),
    "normal": lambda random, count: random.normal(size=(count, 20)),
    "heavy tails": lambda random, count: random.standard_t(2, (count, 8)),
    "skewed": lambda random, count: random.lognormal(0, 1.5, (count, 3)),
    "categories": simulate_categories,
    "spectra": simulate_spectra,
    "replicates": simulate_replicates,
    "text": simulate_text,
}


@dataclass
class Model:
    source: Source
    labeled: Moments
    reference: Reference

    @classmethod
    def from_rows(cls, features, labels):
        data = TrainingData.from_arrays(features, labels).assign_folds(3, 0, False)
        ridges = Penalties.from_rows([0, ridge, 0, 0, 0] for ridge in (1e-3, 0.03, 1))
        source = run_search(data, Gaussian(), Candidates.from_penalties(Settings(), ridges), "auto")[1].source
        labeled = Moments.from_block(Block.from_arrays(features), False, extremes=True)
        return cls(source, labeled, Reference.from_source(source, labeled, features, None))

    def adapt_to_domain(self, domain, domains=1):
        """Return the profile and the predictor of `domain`, or those of the source if it is None."""
        if domain is None:
            return self.reference.profile, LinearPredictor(
                *self.source.unstandardize_model(self.source.baseline)
            )
        adapted = adapt(self.source, domain)
        target = StandardizedDomain(self.source, domain)
        row_profile = self.reference.summarize_rows(target, self.labeled, domains)
        profile = self.reference.build_profile(target, row_profile, adapted, domains)
        return profile, LinearPredictor(adapted.coefficients, adapted.intercepts)

    def build_detector(self, domain=None, domains=1):
        profile, predictor = self.adapt_to_domain(domain, domains)
        return DriftDetector(self.source, self.reference.scaler, profile, predictor.coefficients)

    def build_learner(self, domain=None):
        return ActiveLearner(self.source, self.labeled, self.reference, *self.adapt_to_domain(domain))


def fit_simulated_model(simulator_name, random, count=120):
    features = SIMULATORS[simulator_name](random, count)
    signal = features @ random.normal(size=features.shape[1])
    return Model.from_rows(features, signal + random.normal(size=count) * signal.std() / 5)

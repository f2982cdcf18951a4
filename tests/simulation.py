"""A simulated source domain, and target domains with a population shift or a measurement shift."""

import numpy as np

from s2spark.core.data.training import TrainingData

FACTOR_COUNT, FEATURE_COUNT = 5, 24


class FactorSimulator:
    """Simulates collinear features and a label from a few latent factors."""

    def __init__(self, seed=0, classes=False, labeled=80):
        self.random, self.classes = np.random.default_rng(seed), classes
        self.loadings = self.random.normal(size=(FACTOR_COUNT, FEATURE_COUNT))
        self.effects = np.ones(FACTOR_COUNT) / np.sqrt(FACTOR_COUNT)
        # A new instrument's additive artifact has components inside and outside the span of the loadings.
        self.artifact = 1.5 * self.effects @ self.loadings + 3 * self.random.normal(size=FEATURE_COUNT)
        self.features, self.labels = self.draw_rows(labeled)

    def draw_rows(self, count=300, shift_size=0.0, factor_scale=1.0, artifact=0.0, artifact_std=0.0):
        factors = factor_scale * self.random.normal(size=(count, FACTOR_COUNT)) + shift_size * self.effects
        features = factors @ self.loadings + 0.1 * self.random.normal(size=(count, FEATURE_COUNT))
        features += self.random.normal(artifact, artifact_std, (count, 1)) * self.artifact
        labels = factors @ self.effects + 0.3 * self.random.normal(size=count)
        return features, 1.0 * (labels > 0) if self.classes else labels

    def build_data(self, unlabeled=None, validation=None):
        return TrainingData.from_arrays(self.features, self.labels, unlabeled, validation).assign_folds(
            5, 0, self.classes
        )

"""Simulated classification tasks, most of which break an assumption of the semi-supervised candidates.

Each function takes a random generator, and returns the labeled features and labels, and the target's.
"""

import numpy as np

from s2spark.datasets import simulate_embeddings


def draw_clusters(random, centers, row_count, priors=None):
    labels = random.choice(len(centers), row_count, p=priors)
    return centers[labels] + random.normal(size=(row_count, centers.shape[1])), labels


def draw_linear_labels(random, features, coefficients, intercept=0.0):
    return features, (features @ coefficients + intercept + random.logistic(size=len(features)) > 0).astype(
        int
    )


def simulate_topics(random):
    table = simulate_embeddings(unlabeled=500, seed=random.integers(2**32))
    features, labels = np.array(table["features"].tolist()), table["truth"].to_numpy(int)
    return features[:36], labels[:36], features[36:], labels[36:]


def simulate_no_clusters(random):
    coefficients = random.normal(size=20)
    source, target = (
        draw_linear_labels(random, random.normal(size=(row_count, 20)), coefficients)
        for row_count in (60, 500)
    )
    return *source, *target


def simulate_unrelated_clusters(random):
    centers, coefficients = 3 * random.normal(size=(2, 20)), 4 * np.eye(20)[0]
    centers[:, 0] = 0
    source, target = (
        draw_linear_labels(random, draw_clusters(random, centers, row_count)[0], coefficients)
        for row_count in (40, 500)
    )
    return *source, *target


def simulate_sparse_signal(random):
    coefficients = 4.0 * (np.arange(200) < 2)
    source, target = (
        draw_linear_labels(random, random.normal(size=(row_count, 200)), coefficients)
        for row_count in (60, 500)
    )
    return *source, *target


def simulate_rare_class_with_offset(random):
    coefficients = np.full(10, 0.3)
    source, (features, labels) = (
        draw_linear_labels(random, random.normal(size=(row_count, 10)), coefficients, -2)
        for row_count in (200, 500)
    )
    return *source, features + 0.5 * random.normal(size=10), labels


def simulate_wrong_labels(random):
    centers = 0.5 * random.normal(size=(3, 30))
    (features, labels), target = (draw_clusters(random, centers, row_count) for row_count in (45, 500))
    return features, np.where(random.random(45) < 0.25, random.integers(3, size=45), labels), *target


def simulate_unknown_class(random):
    centers = 0.5 * random.normal(size=(4, 30))
    return *draw_clusters(random, centers[:3], 45), *draw_clusters(random, centers, 500)


def simulate_two_instruments(random):
    centers = 0.5 * random.normal(size=(3, 30))
    source, (features, labels) = (draw_clusters(random, centers, row_count) for row_count in (60, 500))
    return *source, features + random.normal(size=(2, 30))[np.arange(500) % 2], labels


def simulate_label_shift(random):
    centers = 0.4 * random.normal(size=(3, 30))
    return *draw_clusters(random, centers, 60), *draw_clusters(random, centers, 500, [0.8, 0.15, 0.05])


def simulate_offset_and_label_shift(random):
    centers = 0.35 * random.normal(size=(3, 400))
    features, labels = draw_clusters(random, centers, 300, [0.8, 0.15, 0.05])
    return *draw_clusters(random, centers, 50), features + 1.5 * random.normal(size=400), labels


def simulate_anomalous_feature(random):
    """The label depends on `size` alone. In the target, `size` is higher and `paid` is 20% below `listed`."""

    def draw_rows(row_count, size_change, discount):
        size, listed = random.normal(100 + size_change, 30, row_count), random.normal(500, 100, row_count)
        paid = (1 - discount) * listed + random.normal(0, 2, row_count)
        return np.column_stack([size, listed, paid]), (size + random.normal(0, 6, row_count) > 100).astype(
            int
        )

    return *draw_rows(200, 0, 0), *draw_rows(500, 30, 0.2)


SCENARIOS = {
    name.removeprefix("simulate_"): value for name, value in globals().items() if name.startswith("simulate_")
}
del SCENARIOS["embeddings"]

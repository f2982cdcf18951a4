"""A direct implementation of the s2net's definition, with an explicit T, as the tests' reference."""

from dataclasses import dataclass

import numpy as np
from scipy import special

PENALTIES = ("lambda1", "lambda2", "gamma1", "gamma2", "gamma3")


def simulate_data(seed, labeled=60, unlabeled=80, feature_count=8, classes=False, smooth=False):
    """Return correlated features of mixed scales, labels and shifted unlabeled rows. `smooth` gives spectra."""
    random = np.random.default_rng(seed)
    row_count = labeled + unlabeled
    if smooth:
        peaks = np.exp(-(((np.linspace(0, 1, feature_count) - random.random((12, 1))) / 0.15) ** 2))
        rows = random.normal(size=(row_count, 12)) @ peaks + 1e-4 * random.normal(
            size=(row_count, feature_count)
        )
    else:
        rows = random.normal(size=(row_count, feature_count)) + random.normal(
            size=(row_count, 2)
        ) @ random.normal(size=(2, feature_count))
    signal = rows[:labeled] @ (random.normal(size=feature_count) * (np.arange(feature_count) % 3 != 1))
    labels = signal / signal.std() + 0.5 * random.normal(size=labeled) + 0.3
    rows[labeled:] += 0.5 * random.normal(size=feature_count)
    rows = (rows + random.normal(size=feature_count)) * np.exp(random.normal(size=feature_count))
    return rows[:labeled], (labels > 0) * 1.0 if classes else labels, rows[labeled:]


@dataclass
class Definition:
    """The linear or binomial s2net objective. The fields have the estimators' Param names."""

    features: np.ndarray
    labels: np.ndarray
    unlabeled: np.ndarray
    classes: bool = False
    weights: np.ndarray | None = None
    lambda1: float = 0.0
    lambda2: float = 0.01
    gamma1: float = 0.1
    gamma2: float = 100.0
    gamma3: float = 0.0
    frame: str = "extjt"
    projection: str = "never"
    fitIntercept: bool = True
    standardization: bool = True
    svdRank: int | None = None
    scale: np.ndarray | None = None  # the feature scale of all labeled rows, reused for each training fold

    def __post_init__(self):
        weights = np.ones(len(self.labels)) if self.weights is None else self.weights
        self.shares = weights / weights.sum()
        mean, self.mean_label = self.shares @ self.features, self.shares @ self.labels
        self.center = mean * self.fitIntercept
        if self.scale is None:
            self.scale = np.sqrt(self.shares @ (self.features - mean) ** 2) ** self.standardization
        self.z = (self.features - self.center) / self.scale
        self.b0 = (special.logit(self.mean_label) if self.classes else self.mean_label) * self.fitIntercept
        gradient = self.z.T @ (self.shares * (self.labels - self.compute_mean(self.b0)))
        if not (self.fitIntercept or self.classes) and self.frame == "extjt":
            self.b0 = (1 - self.gamma3) * self.mean_label
        self.t = self.build_transform(
            (self.unlabeled - self.center) / self.scale, gradient / np.linalg.norm(gradient)
        )

    def build_transform(self, z, g):
        mu = z.mean(0)
        if self.projection == "always" or (
            self.projection == "auto" and abs(mu @ g) > np.linalg.norm(mu) / 2**0.5
        ):
            z = z - (mu @ g) * g
        mu = z.mean(0) * (self.frame == "extjt")
        u, s, vt = np.linalg.svd(z - mu, full_matrices=False)
        squares = s**2
        if self.svdRank:
            squares[self.svdRank : len(z) - (self.frame == "extjt")] = squares[
                self.svdRank : len(z) - (self.frame == "extjt")
            ].mean()
        weights = 1 if np.isinf(self.gamma2) else np.sqrt(self.gamma2 / (squares + (self.gamma2 or 1)))
        return (u * s * weights) @ vt + self.gamma3 * mu

    def compute_mean(self, eta):
        return special.expit(eta) if self.classes else eta

    def compute_loss(self, y, eta):
        return np.logaddexp(0, eta) - y * eta if self.classes else (y - eta) ** 2 / 2

    def compute_objective(self, coefficients, intercept):
        beta = coefficients * self.scale
        return (
            self.shares @ self.compute_loss(self.labels, self.features @ coefficients + intercept)
            + self.gamma1 * self.compute_loss(self.mean_label, self.b0 + self.t @ beta).mean()
            + self.lambda1 * np.abs(beta).sum()
            + self.lambda2 * beta @ beta
        )

    def compute_violation(self, coefficients, intercept):
        """Return the largest violation of the optimality conditions."""
        beta = coefficients * self.scale
        residuals = self.shares * (self.compute_mean(self.features @ coefficients + intercept) - self.labels)
        gradient = self.z.T @ residuals + 2 * self.lambda2 * beta
        gradient += (
            self.gamma1
            * self.t.T
            @ (self.compute_mean(self.b0 + self.t @ beta) - self.mean_label)
            / len(self.t)
        )
        violations = np.where(
            beta == 0, np.abs(gradient) - self.lambda1, np.abs(gradient + self.lambda1 * np.sign(beta))
        )
        return max(violations.max(), abs(residuals.sum()) if self.fitIntercept else abs(intercept))

    def build_augmented_rows(self):
        """Return rows and targets on which the linear s2net is ½‖targets − rows β‖² plus the elastic net."""
        labeled_scales, unlabeled_scale = np.sqrt(self.shares), np.sqrt(self.gamma1 / len(self.t))
        targets = labeled_scales * (self.labels - self.mean_label * self.fitIntercept)
        rows = np.vstack([labeled_scales[:, None] * self.z, unlabeled_scale * self.t])
        return rows, np.append(targets, np.full(len(self.t), unlabeled_scale * (self.mean_label - self.b0)))

    def unscale_coefficients(self, beta):
        """Return the unscaled coefficients and the intercept for the standardized coefficients `beta`."""
        return beta / self.scale, self.mean_label * self.fitIntercept - self.center @ (beta / self.scale)


def simulate_family(seed, family, *sizes, mean_count=3.0, **options):
    """Return features, labels, unlabeled rows and offsets. `family` is "poisson" or a class count."""
    (x, y, u), random = simulate_data(seed, *sizes, **options), np.random.default_rng(seed)
    if family == "poisson":
        offsets = random.normal(1, 0.5, len(y))
        return x, 1.0 * random.poisson(mean_count * np.exp(y / 2 + offsets - 1)), u, offsets
    scores = (x - x.mean(0)) / x.std(0) @ random.normal(size=(x.shape[1], family)) / np.sqrt(x.shape[1] / 4)
    labels = (scores + random.gumbel(size=scores.shape)).argmax(1) * 1.0
    labels[:family] = np.arange(family)
    return x, labels, u, None


def compute_family_optimality(family, x, y, u, offsets, coefficients, intercepts, **params):
    """Return the multinomial or Poisson objective and its largest optimality violation."""
    definition = Definition(x, y, u, **params | {"projection": "never"})
    shares, z, is_poisson = definition.shares, definition.z, family == "poisson"
    targets = y[:, None] if is_poisson else np.eye(family)[y.astype(int)]
    offsets, mean_target = np.zeros((len(y), 1)) if offsets is None else offsets[:, None], shares @ targets
    compute_mean = np.exp if is_poisson else lambda eta: special.softmax(eta, axis=-1)

    def compute_loss(y, eta):
        if is_poisson:
            return (np.exp(eta) - y * eta - y + special.xlogy(y, y)).sum(-1)
        return special.logsumexp(eta, axis=-1) - (y * eta).sum(-1)

    exposure = np.log(shares @ np.exp(offsets))
    null_intercepts = (np.log(mean_target) - exposure) * definition.fitIntercept
    g = z.T @ (shares[:, None] * (targets - compute_mean(null_intercepts + offsets)))
    rows, projection = (u - definition.center) / definition.scale, params.get("projection", "never")
    component = g @ np.linalg.pinv(g, 1e-8) @ rows.mean(0)
    if projection == "always" or (
        projection == "auto" and np.linalg.norm(component) > np.linalg.norm(rows.mean(0)) / 2**0.5
    ):
        rows = rows - component
    t, beta = definition.build_transform(rows, None), (coefficients * definition.scale).T
    eta, unlabeled_eta = x @ coefficients.T + intercepts + offsets, null_intercepts + exposure + t @ beta
    objective = (
        shares @ compute_loss(targets, eta)
        + definition.gamma1 * compute_loss(mean_target, unlabeled_eta).mean()
    )
    residuals = shares[:, None] * (compute_mean(eta) - targets)
    gradient = (
        z.T @ residuals
        + 2 * definition.lambda2 * beta
        + definition.gamma1 * t.T @ (compute_mean(unlabeled_eta) - mean_target) / len(t)
    )
    violations = np.where(
        beta == 0,
        np.abs(gradient) - definition.lambda1,
        np.abs(gradient + definition.lambda1 * np.sign(beta)),
    )
    violation = max(
        violations.max(), np.abs(residuals.sum(0) if definition.fitIntercept else intercepts).max()
    )
    return objective + definition.lambda1 * np.abs(beta).sum() + definition.lambda2 * (
        beta**2
    ).sum(), violation

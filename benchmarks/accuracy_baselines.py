"""The baseline methods of accuracy.py, on the same rows.

    python benchmarks/accuracy_baselines.py DIRECTORY RESULTS.csv

Needs scikit-learn and skada, but not s2spark. di-PLS is skipped without diPLSlib and a NumPy older than 2.4.
"""

import warnings
from importlib.util import find_spec

import numpy as np
from accuracy_tasks import FOLD_COUNT, UNSHIFTED, build_parser, has_classes, run_tasks
from scipy.signal import savgol_filter
from skada import CORALAdapter, LinearOTMappingAdapter
from sklearn.cluster import KMeans
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, PoissonRegressor, RidgeCV
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import LabelSpreading, SelfTrainingClassifier

MAX_COMPONENTS, MIN_CHANNELS = 20, 50
HAS_DIPLS = find_spec("diPLSlib") is not None and np.lib.NumpyVersion(np.__version__) < "2.4.0"


def fit_tuned_ridge(task, features, labels, seed):
    """Return the prediction function of scikit-learn's cross-validated ridge for the task's family."""
    if task.task == "regression":
        return RidgeCV(np.logspace(-6, 4, 21)).fit(features, labels).predict
    if task.task == "count":
        folds, grid = KFold(FOLD_COUNT, shuffle=True, random_state=seed), {"alpha": np.logspace(-3, 2, 8)}
        model = PoissonRegressor(solver="newton-cholesky")
        search = GridSearchCV(model, grid, cv=folds, scoring="neg_mean_poisson_deviance")
        return search.fit(features, labels).predict
    labels, folds = labels.astype(int), StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=seed)
    # A class with one row cannot be cross-validated, so that row is used only in the final fit.
    is_splittable = np.bincount(labels)[labels] > 1
    search = LogisticRegressionCV(Cs=np.logspace(-3, 4, 8), cv=folds, scoring="neg_log_loss", max_iter=200)
    penalty = np.ravel(search.fit(features[is_splittable], labels[is_splittable]).C_)[0]
    model = LogisticRegression(C=penalty, max_iter=1000).fit(features, labels)

    def predict_probabilities(rows):
        return model.predict_proba(rows) @ np.eye(labels.max() + 1)[model.classes_]

    predict_probabilities.penalty = penalty
    return predict_probabilities


def predict_pls(features, labels, target, seed):
    """Yield the predictions of PLS, and of di-PLS with its heuristic penalty. Both recenter the target."""
    folds = KFold(FOLD_COUNT, shuffle=True, random_state=seed)
    grid = {"n_components": range(1, min(MAX_COMPONENTS, features.shape[1]) + 1)}
    tuning = GridSearchCV(PLSRegression(scale=False), grid, cv=folds, scoring="neg_mean_squared_error")
    pls = tuning.fit(features, labels).best_estimator_
    source, target, mean = features - features.mean(0), target - target.mean(0), labels.mean()
    yield "recentered PLS", 0, mean + target @ pls.coef_.ravel()
    if not HAS_DIPLS:
        return
    from diPLSlib.functions import dipals  # `DIPLS` wraps `dipals`, but requires an older scikit-learn

    centered_labels = (labels - mean)[:, None]
    coefficients = dipals(source, centered_labels, source, target, pls.n_components, 0, heuristic=True)[0]
    yield "di-PLS", 0, mean + target @ coefficients.ravel()


def predict_derivative_pls(rows, seed):
    """Yield the predictions of PLS on a Savitzky–Golay derivative, whose order and components are cross-validated.

    The target is taken as it is, recentered, or pooled with the source after its labels have set its offset.
    """
    window = max(int(0.03 * rows.features.shape[1]) // 2 * 2 + 1, 5)

    def predict_path(features, labels, scored):
        """Return the predictions (rows × component counts) for 1 to `MAX_COMPONENTS` components."""
        pls = PLSRegression(MAX_COMPONENTS, scale=False).fit(features, labels)
        return labels.mean() + np.cumsum(pls.transform(scored) * pls.y_loadings_, axis=1)

    def fit_pls(features, labels):
        errors, derivatives = [], [savgol_filter(features, window, 2, order) for order in (1, 2)]
        folds = list(KFold(FOLD_COUNT, shuffle=True, random_state=seed).split(features))
        for filtered in derivatives:
            residuals = [
                predict_path(filtered[train], labels[train], filtered[test]) - labels[test, None]
                for train, test in folds
            ]
            errors.append(np.square(np.vstack(residuals)).sum(0))
        index, column = np.unravel_index(np.nanargmin(errors), np.shape(errors))
        return lambda scored: predict_path(
            derivatives[index], labels, savgol_filter(scored, window, 2, index + 1)
        )[:, column]

    predictions = fit_pls(rows.features, rows.labels)(rows.target)
    yield "PLS on derivatives", 0, predictions
    yield "recentered PLS on derivatives", 0, predictions - predictions.mean() + rows.labels.mean()
    for label_count in rows.label_counts:
        # Centering the labeled rows per domain is equivalent to fitting one intercept per domain.
        features, labels = rows.target[:label_count], rows.truth[:label_count]
        predict = fit_pls(
            np.vstack([rows.features - rows.features.mean(0), features - features.mean(0)]),
            np.append(rows.labels - rows.labels.mean(), labels - labels.mean()),
        )
        yield "PLS on derivatives", label_count, labels.mean() + predict(rows.target - features.mean(0))


def predict_semi_supervised(rows, source, target, penalty):
    """Yield the class probabilities of self-training, label spreading and k-means seeded with the class means."""
    labels = rows.labels.astype(int)
    classes, partial_labels = np.unique(labels), np.append(labels, np.full(len(target), -1))
    one_hot, standardized = np.eye(labels.max() + 1)[classes], np.vstack([source, target])
    self_training = SelfTrainingClassifier(LogisticRegression(C=penalty, max_iter=200))
    yield "self-training", 0, self_training.fit(standardized, partial_labels).predict_proba(target) @ one_hot
    raw = np.vstack([rows.features, rows.target])
    for suffix, features in {"": StandardScaler().fit_transform(raw), ", raw": raw}.items():
        spreading = LabelSpreading("knn", alpha=0.8).fit(features, partial_labels)
        yield f"label spreading{suffix}", 0, spreading.label_distributions_[len(labels) :] @ one_hot
        seeds = np.stack([features[: len(labels)][labels == label].mean(0) for label in classes])
        clusters = KMeans(len(classes), init=seeds, n_init=1).fit_predict(features)
        yield f"seeded k-means{suffix}", 0, one_hot[clusters[len(labels) :]]


def predict_baselines(task, rows, seed):
    scaler, labels = StandardScaler().fit(rows.features), rows.labels
    source, target = scaler.transform(rows.features), scaler.transform(rows.target)
    predict_ridge = fit_tuned_ridge(task, source, labels, seed)
    yield "scikit-learn", 0, predict_ridge(target)
    yield "recentered ridge", 0, predict_ridge(target - target.mean(0))
    yield "standardized", 0, predict_ridge(StandardScaler().fit_transform(target))
    if has_classes(task):
        yield from predict_semi_supervised(rows, source, target, predict_ridge.penalty)
    for label_count in rows.label_counts:
        pooled_labels = np.append(labels, rows.truth[:label_count])
        for method, target_features in {
            "pooled": target,
            "pooled, recentered": target - target.mean(0),
        }.items():
            # The domain indicator is 3 instead of 1, to weaken the penalty on its coefficient.
            with_indicator = np.column_stack([target_features, np.full(len(target_features), 3.0)])
            pooled = np.vstack([np.pad(source, [(0, 0), (0, 1)]), with_indicator[:label_count]])
            yield method, label_count, fit_tuned_ridge(task, pooled, pooled_labels, seed)(with_indicator)
    if task.task == "regression" and rows.features.shape[1] >= MIN_CHANNELS:
        yield from predict_derivative_pls(rows, seed)
    # The remaining methods assume a measurement shift, so tasks without a measurement shift are skipped.
    if task.shift in ("population", "none", *UNSHIFTED):
        return
    all_features, domains = np.vstack([source, target]), np.repeat([1, -2], [len(source), len(target)])
    for method, adapter in {"CORAL": CORALAdapter(), "linear OT": LinearOTMappingAdapter(reg=1e-3)}.items():
        mapped = adapter.fit_transform(all_features, sample_domain=domains)
        yield method, 0, fit_tuned_ridge(task, mapped[: len(source)], labels, seed)(mapped[len(source) :])
    if not has_classes(task):
        yield from predict_pls(rows.features, labels, rows.target, seed)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_tasks(build_parser(__doc__).parse_args(), predict_baselines)

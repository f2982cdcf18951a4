"""Render a search model as one self-contained HTML page, section by section."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame

from s2spark.core.adaptation.anonymization import MIN_SAMPLES
from s2spark.core.adaptation.method import OUTLIERS_IGNORED
from s2spark.core.arrays import Array
from s2spark.core.diagnostics.errors import OWN_LABELS_BASIS
from s2spark.exceptions import InputError, format_count, format_name_list
from s2spark.model import FittedModel
from s2spark.model.threshold_metrics import (
    explain_missing_curves,
    find_measured_domains,
    get_curves,
)
from s2spark.report import plots, text
from s2spark.report.class_metrics import ClassMetrics
from s2spark.report.feature_groups import FeatureGroups
from s2spark.report.markup import (
    MAX_TABLE_ROWS,
    MAX_VISIBLE_ROWS,
    Html,
    Section,
    build_tag,
    render_bar,
    render_collapsible_table,
    render_figure,
    render_page,
    render_table,
)
from s2spark.report.novel_rows import find_flagged_rows
from s2spark.search_result import SearchResult, SearchStage

_MAX_PANELS = 6
_CURVES_DESCRIPTION = "ROC, precision-recall and calibration curves"


def render_html(
    model: SearchStage,
    feature_names: Sequence[str] | None,
    rows: DataFrame | None,
    id_columns: Sequence[str] = (),
) -> str:
    """Return the report on `model`, with `feature_names` if given. It lists the novel `rows` by `id_columns`."""
    title = f"A model of {model.searchResult.best.getLabelCol()}"
    return render_page(title, _render_model(model, feature_names, rows, id_columns))


def render_combined_html(
    models: Mapping[str, SearchStage],
    rows: DataFrame | None = None,
    id_columns: Sequence[str] = (),
    feature_names: Sequence[str] | None = None,
) -> str:
    """Return one page for the search models of several labels: a table of their headlines, then each one's report."""
    headlines = [build_tag("span", text.build_headline(model)) for model in models.values()]
    body = [render_table(pd.DataFrame({"label": list(models), "result": pd.Series(headlines, dtype=object)}))]
    for label, model in models.items():
        sections = _render_model(model, feature_names, rows, id_columns)
        body.append(build_tag("section", build_tag("h1", label), *sections))
    return render_page(f"Models of {format_count(len(models), 'label')}", body)


def _render_model(
    model: SearchStage, feature_names: Sequence[str] | None, rows: DataFrame | None, id_columns: Sequence[str]
) -> list[Html]:
    """Return the HTML elements of the report on `model`: its headline, then each non-empty section."""
    result = (
        model.searchResult if feature_names is None else _rename_features(model.searchResult, feature_names)
    )
    groups = FeatureGroups.from_search_result(result)
    body = [build_tag("p", text.build_headline(model), css_class="headline")]
    for heading, section in {
        "": _render_overview(result),
        "ROC, precision and calibration": _render_class_curves(result),
        "Predicted against actual": _render_held_out_predictions(result),
        "The shift": _render_shift(result, groups),
        "Coefficients": _render_coefficients(result, groups),
        "Flagged rows": _render_flagged_rows(model, groups, rows, id_columns),
        "Tuning": _render_tuning(model, groups),
    }.items():
        items = [item if isinstance(item, Html) else build_tag("p", item) for item in section]
        if heading and items:
            body.append(build_tag("h2", heading))
        body += items
    return body


def _rename_features(result: SearchResult, feature_names: Sequence[str]) -> SearchResult:
    if len(feature_names) != result.best.numFeatures:
        raise InputError(
            f"featureNames has {len(feature_names):,} names for {result.best.numFeatures:,} features."
        )
    return replace(
        result,
        features=result.features.assign(name=[str(feature_names[position]) for position in result.positions]),
    )


def _render_overview(result: SearchResult) -> Section:
    yield text.describe_label(result)
    yield result.summary.explanation
    if result.has_domains and (fitted_model := result.fitted_model):
        domains = text.tabulate_domains(result, fitted_model)
        yield from render_collapsible_table(domains, len(domains), "model.domains")


def _render_class_curves(result: SearchResult) -> Section:
    if not result.class_names or (fitted_model := result.fitted_model) is None:
        return
    if (metrics := ClassMetrics.from_search_result(result, fitted_model)) is None:
        yield f"This model has no curves. {explain_missing_curves(fitted_model)}"
        return
    if metrics.is_binary:
        yield from _render_binary_curves(result, fitted_model, metrics)
    else:
        yield from _render_multiclass_curves(metrics)
    if fitted_model.source.has_balanced_weights:
        yield (
            "These metrics count rows, without the weights that balance the classes. "
            "Those weights raise a rare class's probability above its frequency."
        )


def _render_binary_curves(result: SearchResult, fitted_model: FittedModel, metrics: ClassMetrics) -> Section:
    curve, name = metrics.positive_curve, metrics.positive_name
    curves = [(metrics.origin, curve)]
    caption = (
        f"Recall is the fraction of the {name!r} rows that the model finds, and precision is the fraction of its "
        f"{name!r} predictions that are right. The average precision is {curve.average_precision:.2f}, where "
        f"chance gives {curve.prevalence:.2g}. "
        "If the probabilities are calibrated, the last curve is within two standard errors (the bars) of the diagonal."
    )
    if result.has_domains and (measured_errors := find_measured_domains(fitted_model)):
        domain_curves = [
            (text.format_domain(key), get_curves(fitted_model, errors)[curve.class_index])
            for key, errors in measured_errors.items()
        ]
        curves += sorted(domain_curves, key=lambda pair: pair[1].auc)[: _MAX_PANELS - 1]
        if len(measured_errors) >= _MAX_PANELS:
            caption += f" Of the {len(measured_errors):,} domains with curves of their own, these have the lowest AUC."
    yield caption

    points = [
        (f"threshold {point.threshold:g}{note}", point.recall, point.precision)
        for point, note in [(metrics.compute_current_point(), ""), (metrics.find_better_point(), ", best F1")]
        if point and point.recall
    ]
    yield render_figure(_CURVES_DESCRIPTION, plots.plot_class_curves, curves, points, True)
    if len(table := metrics.tabulate_thresholds()):
        yield (
            f"A row is predicted as {name!r} when the probability of {metrics.class_names[1]!r} is "
            f"{'above' if curve.class_index else 'at most'} the threshold. "
            "Set it with score --threshold, or with model.setThreshold."
        )
        yield render_table(table)


def _render_multiclass_curves(metrics: ClassMetrics) -> Section:
    curves = sorted(
        (curve for curve in metrics.curves if np.isfinite(curve.auc)), key=lambda curve: curve.auc
    )
    caption = (
        "Each class is compared with all the others. Recall is the fraction of its rows that the model finds, and "
        "precision is the fraction of its predictions that are right. "
        "If the probabilities are calibrated, the last curves follow the diagonal."
    )
    if len(curves) > _MAX_PANELS:
        caption += f" The curves are those of the {_MAX_PANELS} classes with the lowest AUC."
    yield caption
    named_curves = [(metrics.class_names[curve.class_index], curve) for curve in curves[:_MAX_PANELS]]
    yield render_figure(_CURVES_DESCRIPTION, plots.plot_class_curves, named_curves, [], False)
    yield from render_collapsible_table(
        metrics.tabulate_classes(), len(metrics.curves), "model.thresholdMetrics"
    )


def _render_held_out_predictions(result: SearchResult) -> Section:
    if (fitted_model := result.fitted_model) is None or not len(fitted_model.source_profile.errors.pairs):
        yield "This model keeps no held-out predictions."
        return
    labeled_domains = [
        (text.truncate_text(name, 16), profile.errors)
        for name, profile in zip(
            text.get_domain_names(result, fitted_model), fitted_model.profiles, strict=True
        )
        if profile.errors.basis == OWN_LABELS_BASIS and len(profile.errors.pairs)
    ]
    labeled_domains.sort(key=lambda pair: -pair[1].expected)
    panels = [
        (
            f"{name}\n{errors.pairs[:, 2].sum():,.0f} labels, error {text.format_error(result, errors.expected)}",
            errors.pairs,
        )
        for name, errors in [
            ("the source", fitted_model.source_profile.errors),
            *labeled_domains[: _MAX_PANELS - 1],
        ]
    ]
    caption = "Each label is predicted by a model that was fitted without it."
    if not result.class_names:
        caption += f" A model stores no rows, so predictions are averaged in groups of {MIN_SAMPLES} or more."
    if len(labeled_domains) >= _MAX_PANELS:
        caption += f" Of the {len(labeled_domains):,} domains with labels of their own, these have the largest error."
    elif not labeled_domains and (fitted_model.table["shift"] != "none").any():
        caption += " These are the source's labels only: they do not show how the model does on shifted rows."
    yield caption
    yield render_figure(
        "predicted against actual", plots.plot_held_out_predictions, panels, result.class_names
    )


def _render_shift(result: SearchResult, groups: FeatureGroups) -> Section:
    fitted_model, features = result.fitted_model, result.features
    if not result.summary.numUnlabeled and result.domain_type is None:
        yield "There were no unlabeled rows, so no shift was measured."
        return
    if fitted_model is None:
        mean_differences = (features["unlabeledMean"] - features["labeledMean"]) / features["labeledSpread"]
        shifts = [("the target", np.nan_to_num(mean_differences.to_numpy(), posinf=0, neginf=0))]
    else:
        table = fitted_model.table.assign(name=text.get_domain_names(result, fitted_model))
        table = table.sort_values("distance", ascending=False, kind="stable")
        if len(table) > 1:
            yield "A distance of 1 is that of a typical row from the center of its own domain."
            yield render_figure("distance by domain", plots.plot_domain_distances, table)
        shifts = [(name, np.zeros(len(features))) for name in table["name"][:_MAX_PANELS]]
        for (_, shift), index in zip(shifts, table.index, strict=False):
            shift[fitted_model.source.columns] = fitted_model.profiles[index].center
    subject = f"the {_MAX_PANELS} farthest domains" if result.summary.numDomains > _MAX_PANELS else "the rows"
    yield f"Where {subject} lie on average. The gray band is one standard deviation about the source's mean."
    for spectrum in groups.spectra:
        yield render_figure(f"shift by {spectrum.axis}", plots.plot_spectrum_shift, spectrum, shifts)
    if len(groups.indices):
        max_shifts = np.max([abs(shift[groups.indices]) for _, shift in shifts], axis=0)
        indices = groups.indices[np.argsort(-max_shifts, kind="stable")[:MAX_VISIBLE_ROWS]]
        yield render_figure(
            "the features that moved most", plots.plot_feature_shift, indices, groups.names, shifts
        )


def _render_coefficients(result: SearchResult, groups: FeatureGroups) -> Section:
    coefficients = result.best_predictor.coefficients[None]
    classes, label = result.class_names, repr(result.best.getLabelCol())
    response_name = f"the logarithm of {label}" if result.family.link == "log" else label
    if classes:
        response_name = f"the log-odds of {classes[1]!r}" if len(classes) == 2 else "a class's score"
    caption = f"A coefficient is the change in {response_name} for one unit of a feature, with the others held fixed."
    if result.has_domains and result.stored_model:
        coefficients = np.concatenate([coefficients, result.stored_model.coefficients])
        caption += " These are the source's, from which each domain's model starts."
    used_count = np.count_nonzero(coefficients[0].any(0))
    yield f"{caption} The model uses {used_count:,} of the {result.best.numFeatures:,} features."
    output_names = classes if len(classes) > 2 else [""]
    panels = {
        name and f"class {name}": coefficients[:, index]
        for index, name in enumerate(output_names[:_MAX_PANELS])
    }
    for spectrum in groups.spectra:
        means = result.features["labeledMean"].to_numpy()
        yield render_figure(
            f"coefficient by {spectrum.axis}", plots.plot_spectrum_coefficients, spectrum, means, panels
        )
    if groups.spectra and len(output_names) > _MAX_PANELS:
        yield f"model.coefficientTable also has the other {len(output_names) - _MAX_PANELS:,} classes."
    if (contrasts := groups.compute_contrasts(coefficients)[..., groups.indices]).any():
        caption = "The effect is that of one standard deviation, and so compares features."
        if (groups.references >= 0).any():
            caption += " A category's levels are contrasts with its most frequent level."
        yield caption
        yield from _render_coefficient_table(result, groups, contrasts, output_names)


def _render_coefficient_table(
    result: SearchResult, groups: FeatureGroups, contrasts: Array, output_names: list[str]
) -> Section:
    effects = contrasts[0] * result.features["labeledSpread"].to_numpy()[groups.indices]
    nonzero_indices = np.flatnonzero(contrasts.any(0))
    order = nonzero_indices[
        np.argsort(-abs(effects.ravel()[nonzero_indices]), kind="stable")[:MAX_TABLE_ROWS]
    ]
    output_indices, feature_indices = np.unravel_index(order, effects.shape)
    table = pd.DataFrame({"feature": groups.labels[groups.indices[feature_indices]]})
    if len(output_names) > 1:
        table["class"] = np.array(output_names)[output_indices]
    table["coefficient"] = contrasts[0, output_indices, feature_indices]
    if len(contrasts) > 1:
        table["in the domains"] = [
            " to ".join(dict.fromkeys(map(text.format_number, (domain_values.min(), domain_values.max()))))
            for domain_values in contrasts[1:, output_indices, feature_indices].T
        ]
    table["effect"] = effects[output_indices, feature_indices]
    table[""] = pd.Series(
        [
            render_bar(effect)
            for effect in effects[output_indices, feature_indices] / (abs(effects).max() or 1)
        ],
        dtype=object,
    )
    yield from render_collapsible_table(table, len(nonzero_indices), "model.coefficientTable")


def _render_flagged_rows(
    model: SearchStage, groups: FeatureGroups, rows: DataFrame | None, id_columns: Sequence[str]
) -> Section:
    result, summary = model.searchResult, model.searchResult.summary
    if summary.numSetAside:
        yield (
            f"Training excluded {summary.numSetAside:,} of the unlabeled rows, for corrupt values in "
            f"{format_name_list(summary.corruptFeatures)}."
        )
    if fitted_model := result.fitted_model:
        domain_corrections = zip(
            text.get_domain_names(result, fitted_model), fitted_model.table["corrections"], strict=True
        )
        if outlier_domains := [
            name for name, corrections in domain_corrections if OUTLIERS_IGNORED in corrections
        ]:
            yield f"Training ignored labels of {format_name_list(outlier_domains)} as outliers."
    if rows is None:
        instruction = "Call toHtml(rows=…)" if fitted_model else "Fit it again, and call toHtml(rows=…)"
        yield f"A model keeps no rows. {instruction} to list those whose predictions are unreliable."
        return
    row_count, flagged_count, flagged_rows = find_flagged_rows(model, rows, groups.names, id_columns)
    caption = (
        f"Flagged: {flagged_count:,} of {row_count:,} rows. A row with a novelty above 1 is an outlier, "
        "so its prediction is unreliable. About 1 in 100 in-distribution rows lies just above 1."
    )
    yield (
        f"{caption} These are the {len(flagged_rows)} most novel."
        if flagged_count > len(flagged_rows)
        else caption
    )
    if flagged_count:
        yield render_table(flagged_rows)


def _render_tuning(model: SearchStage, groups: FeatureGroups) -> Section:
    result, best_params = model.searchResult, model.searchResult.best_params.items()
    params_text = ", ".join(
        f"{name}={text.format_number(value) if isinstance(value, float) else value}"
        for name, value in best_params
    )
    yield (
        f"Selector: {result.summary.selector}. Candidates: {len(result.results):,}. "
        f"The best one has {params_text}."
    )
    if len(result.results) > 1:
        yield "Each line is one penalty path, and lower is better. The score only ranks the candidates."
        yield render_figure("score by penalty", plots.plot_candidate_scores, result.results)
    if result.results["index"].any() and result.coefficients.any():
        yield "The largest effects along the chosen path, as the penalty falls."
        standard_deviations = result.features["labeledSpread"].to_numpy()
        yield render_figure(
            "effect by penalty",
            plots.plot_regularization_path,
            result.results,
            groups.compute_contrasts(result.coefficients),
            standard_deviations,
            groups.labels,
        )

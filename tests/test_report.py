"""The HTML report of a search model."""

import re
import subprocess
import sys
from base64 import b64decode
from dataclasses import replace
from html import unescape
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from fitted_models import adapt_fitted_model
from frames import to_frame
from matplotlib.figure import Figure
from pyspark.sql import functions as F
from pyspark.sql.types import StringType
from sklearn.metrics import average_precision_score, roc_auc_score

from s2spark import InputError, S2NetClassifier, S2NetRegressor, S2NetSearch, S2NetSearchModel
from s2spark.datasets import simulate_spectra
from s2spark.report import build_headline
from s2spark.report.feature_groups import FeatureGroups
from s2spark.report.page import render_combined_html
from s2spark.report.plots import plot_candidate_scores
from s2spark.report.row_numbers import ROW_NUMBER, add_row_numbers

SPECIAL_NAMES = ["<script>alert(1)</script>", r"$\bad{$", "_a & b"]
SPECTRUM, UNRELATED = [f"nm{1100 + 35 * k}" for k in range(41)], [f"x{k}" for k in range(14)]
NAMES = [*SPECTRUM[::-1], *UNRELATED, *SPECIAL_NAMES, "smoker=no", "smoker=yes"]
LABEL = "<i>fat</i>"


def make_named_frame(spark, x, y, u):
    attributes = [{"idx": index, "name": name} for index, name in enumerate(NAMES)]
    rows = to_frame(spark, x, y, u, id=range(1000, 1220)).withColumnRenamed("label", LABEL).coalesce(1)
    features = F.col("features").alias("features", metadata={"ml_attr": {"attrs": {"numeric": attributes}}})
    site = F.when(F.col("id") < 1120, SPECIAL_NAMES[2]).otherwise(SPECIAL_NAMES[1]).alias("site")
    return rows.select(F.col("id").cast("int"), site, f"`{LABEL}`", features)


@pytest.fixture(scope="module")
def rows(spark):
    rng, table = np.random.default_rng(0), simulate_spectra(labeled=120, unlabeled=100, wavelengths=41)
    is_smoker = rng.random(220) < 0.3
    x = np.c_[table[SPECTRUM[::-1]], rng.normal(size=(220, 17)), ~is_smoker, is_smoker]
    y = table["truth"].to_numpy() + 8 * is_smoker + x[:, -5:-2] @ [3, 2, 1]
    x[-1, -4] = -999
    return make_named_frame(spark, x[:120], y[:120], x[120:])


@pytest.fixture(scope="module")
def model(rows):
    return S2NetSearch(estimator=S2NetRegressor(labelCol=LABEL), domainCol="site").fit(rows)


@pytest.fixture(scope="module")
def page(model, rows):
    return model.toHtml(rows=model.transform(rows))


def parse_table_rows(page):
    """Return the cell texts of each table row in `page`."""
    rows = [re.findall(r"<td[^>]*>(.*?)</td>", row) for row in re.findall(r"<tr>(.*?)</tr>", page)]
    return [list(map(unescape, row)) for row in rows if row]


def test_report_starts_with_the_error_and_ends_with_tuning(model, page):
    max_error_domain, min_error_domain = model.domains.orderBy(F.desc("estimatedError")).collect()
    assert f"{min_error_domain.estimatedError:.3g}" in build_headline(model)
    assert f"{max_error_domain.estimatedError:.3g} in {LABEL!r}" in build_headline(model)
    assert ("no guarantee" in build_headline(model)) == ("widened" in max_error_domain.errorBasis)
    assert build_headline(model) in unescape(page[: page.index("<h2>")])
    headings = ["Predicted against actual", "The shift", "Coefficients", "Flagged rows", "Tuning"]
    assert re.findall("<h2>(.*?)</h2>", page) == headings
    assert {tuple(row[:3]) for row in parse_table_rows(page)[:2]} == {
        (SPECIAL_NAMES[1], "0", "99"),
        (SPECIAL_NAMES[2], "120", "0"),
    }


@pytest.mark.portability
def test_report_is_self_contained_and_escapes_names(page):
    assert {source[:26] for source in re.findall(r'(?:src|href)="([^"]*)', page)} == {
        "data:image/svg+xml;base64,"
    }
    assert "<script" not in page and "<i>" not in page
    images = [ElementTree.fromstring(b64decode(encoded)) for encoded in re.findall('base64,(.*?)"', page)]
    texts = {text.strip() for image in images for text in image.itertext()}
    assert set(SPECIAL_NAMES) <= texts and set(SPECIAL_NAMES) <= {row[0] for row in parse_table_rows(page)}


def test_spectrum_is_plotted_by_wavelength_and_a_binary_category_as_a_contrast(model, page):
    # A model in format 1 has no stored correlations.
    for result in (
        model.searchResult,
        replace(model.searchResult, stored_model=None),
    ):
        groups = FeatureGroups.from_search_result(result)
        (spectrum,) = groups.spectra
        assert groups.names[spectrum.indices].tolist() == SPECTRUM and spectrum.points[0] == 1100
        assert groups.labels[groups.indices].tolist() == [
            *UNRELATED,
            *SPECIAL_NAMES,
            "smoker: yes against no",
        ]
    no, yes = model.bestModel.coefficients[-2:]
    (contrast,) = [row for row in parse_table_rows(page) if row[0].startswith("smoker")]
    assert contrast[1] == f"{yes - no:.3g}" and yes - no == pytest.approx(8, abs=1)
    assert 'alt="coefficient by wavelength (nm)"' in page


def test_a_preprocessed_spectrum_keeps_its_axis(model):
    features = model.searchResult.features
    result = replace(
        model.searchResult, features=features.assign(name="derivative1(snv(" + features["name"] + "))")
    )
    (spectrum,) = FeatureGroups.from_search_result(result).spectra
    assert spectrum.axis == "wavelength (nm)" and spectrum.points[0] == 1100


def test_most_novel_row_is_listed_first_with_its_reason(page):
    section = page[page.index("<h2>Flagged rows") :]
    assert "excluded 1 of the unlabeled rows" in section and "of 220 rows" in section
    first_row = parse_table_rows(section)[0]
    assert first_row[:2] == ["220", SPECIAL_NAMES[1]] and first_row[-1].startswith(
        f"{SPECIAL_NAMES[1]} is -999"
    )
    assert ">id<" not in section and ">1219<" not in section  # `id` is not a feature


@pytest.mark.portability
def test_row_numbers_count_across_partitions(spark):
    rows = add_row_numbers(spark.range(0, 20, 1, 5).where("id not between 3 and 8"))
    assert [row[ROW_NUMBER] for row in rows.collect()] == list(range(1, 15))


def test_format_1_model_has_a_report_and_accepts_feature_names(spark):
    format_1_model = S2NetSearchModel.load(Path(__file__).parent / "saved" / "format-1" / "search-model")
    names = [f"name {letter}" for letter in "abcdefgh"[: format_1_model.bestModel.numFeatures]]
    page = format_1_model.toHtml(names)
    reported_coefficients = {row[0]: row[1] for row in parse_table_rows(page)}
    assert reported_coefficients == {
        name: f"{x:.3g}" for name, x in zip(names, format_1_model.bestModel.coefficients, strict=True) if x
    }
    assert "unknown" in build_headline(format_1_model)
    with pytest.raises(InputError, match="1 names for"):
        format_1_model.toHtml(["first"])


def test_classifier_report_has_an_error_rate(spark):
    x = np.random.default_rng(0).normal(size=(120, 2))
    rows = to_frame(spark, x[:90], np.digitize(x[:90, 0], [-0.5, 0.5]), x[90:]).coalesce(1)
    model = S2NetSearch(estimator=S2NetClassifier(gamma1=0, lambda1=0), selector="cv").fit(rows)
    assert f"on about {model.domains.first().estimatedError:.1%} of rows" in build_headline(model)
    table_rows = parse_table_rows(model._repr_html_())
    class_counts = {row[0]: int(row[1]) for row in table_rows[:3]}
    assert [class_counts[name] for name in "012"] == np.bincount(np.digitize(x[:90, 0], [-0.5, 0.5])).tolist()
    assert {row[1] for row in table_rows if row[0] == "feature 0"} == {
        "0",
        "1",
        "2",
    }


@pytest.mark.parametrize("rare_class", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_report_of_a_rare_class_starts_with_the_auc_and_has_curves(spark, rare_class):
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 2))
    is_rare = x[:, 0] + random.logistic(size=600) > 2
    search = S2NetSearch(estimator=S2NetClassifier(gamma1=0, lambda1=0, lambda2=0.001), numFolds=3)
    model = search.fit(to_frame(spark, x, 1.0 * (is_rare == rare_class)).coalesce(1))
    headline, page = build_headline(model), model.toHtml()
    auc = float(re.match(r"The AUC is ([.\d]+) for 'label'", headline)[1])
    assert auc == pytest.approx(roc_auc_score(is_rare, x[:, 0]), abs=0.03)
    assert f"class '{rare_class}' makes up {is_rare.mean():.0%}" in headline
    assert f"600 held-out labels of the source, {is_rare.sum()} of them '{rare_class}'" in headline
    assert ("applies to the probability of '1'" in headline) == (rare_class == 0)
    assert 'alt="ROC, precision-recall and calibration curves"' in page

    ((threshold, _, recall, precision, *_),) = [row for row in parse_table_rows(page) if row[-1] == "best F1"]
    metrics_text = f"its recall is {recall} and its precision {precision}."
    assert f"At {threshold}, which has the best F1, {metrics_text}" in headline
    assert f"threshold {threshold}, {metrics_text}" in build_headline(model.setThreshold(float(threshold)))
    is_predicted = (model.fittedModel.predict(x).prediction == rare_class)[is_rare]
    assert is_predicted.mean() == pytest.approx(float(recall[:-1]) / 100, abs=0.08)
    (metrics,) = model.evaluate(to_frame(spark, x, 1.0 * (is_rare == rare_class)).coalesce(1)).collect()
    assert (metrics["class"], metrics.recall) == (str(rare_class), pytest.approx(is_predicted.mean()))
    scores = model.fittedModel.predict(x).probability[:, rare_class]
    expected_areas = roc_auc_score(is_rare, scores), average_precision_score(is_rare, scores)
    assert (metrics.auc, metrics.areaUnderPR) == pytest.approx(expected_areas, abs=1e-3)

    fitted_model = adapt_fitted_model(model.searchResult.stored_model, x + 3, key="unlabeled")
    labels = 1.0 * ((x[:, 0] + random.logistic(size=600) > 2) == rare_class)
    fitted_model = adapt_fitted_model(fitted_model, x[:200] + 0.01, labels[:200], key="labeled")
    model._result = replace(model.searchResult, stored_model=fitted_model, domain_type=StringType())
    assert "In 1 of the 3 domains, the rows have shifted" in build_headline(model)
    page = model.toHtml()
    auc_by_domain = {row[0]: row[-1] for row in parse_table_rows(page)[:3]}
    assert auc_by_domain["unlabeled"] == "" and float(auc_by_domain["labeled"]) > 0.6
    assert f"labeled: AUC {auc_by_domain['labeled']}".encode() in b64decode(
        re.search('base64,(.*?)"', page)[1]
    )


@pytest.mark.slow
def test_headline_of_several_classes_with_a_large_majority_starts_with_the_mean_auc(spark):
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 2))
    labels = np.digitize(2 * x[:, 0] + random.logistic(size=300), [2.5, 4])
    search = S2NetSearch(estimator=S2NetClassifier(gamma1=0, lambda1=0, lambda2=0.001), numFolds=2)
    headline = build_headline(search.fit(to_frame(spark, x, labels).coalesce(1)))
    assert re.match(r"The mean AUC is 0\.[89]\d for the classes of 'label'", headline)
    assert (
        f"'0' makes up {np.mean(labels == 0):.0%} of the rows, and the recall of the other classes"
        in headline
    )


def test_combined_report_has_each_headline_and_escapes_labels(model):
    page = render_combined_html({LABEL: model, "other": model})
    assert unescape(page).count(build_headline(model)) == 4 and page.count("<h2>Tuning") == 2
    assert "<i>" not in page


def test_report_states_zero_used_features_and_no_unlabeled_rows(spark):
    rows = to_frame(spark, [[1.0], [2.0], [3.0]], [4, 4, 4])
    page = S2NetSearch(estimator=S2NetRegressor(gamma1=0, lambda2=0)).fit(rows).toHtml()
    assert "uses 0 of the 1" in page and "no unlabeled rows" in page


def test_the_headline_needs_no_matplotlib():
    source_code = "import sys, s2spark.report; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source_code]).returncode == 0


def test_score_plot_has_distinct_tick_labels_and_a_legend_of_the_drawn_lines():
    results = pd.DataFrame({"lambda2": [1, 0.1, 0.01], "cvLoss": [0.381, 0.379, 0.38], "index": range(3)})
    results = results.assign(lambda1=0.0, gamma1=0.0, sequence=0, selected=results["index"] == 1)
    plot_candidate_scores(figure := Figure(), results)
    (axes,) = figure.axes
    tick_labels = [label.get_text() for label in axes.get_yticklabels()]
    assert len(set(tick_labels)) == len(tick_labels) > 3
    assert [label.get_text() for label in axes.get_legend().get_texts()] == ["chosen path", "chosen"]

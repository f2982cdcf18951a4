"""The report's plots. Each `plot_` function draws on an empty figure."""

from __future__ import annotations

import base64
import io
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from s2spark.core.arrays import Array
from s2spark.core.diagnostics.class_curves import ClassCurve
from s2spark.report.class_metrics import build_confusion_matrix
from s2spark.report.feature_groups import SpectrumGroup
from s2spark.report.text import SHIFT_LABELS, format_number, truncate_text

_GRAY, _BLUE, _ORANGE, _RED = "#8a8f98", "#2f6fb3", "#e07b00", "#c23b3b"
_SHIFT_COLORS = {"measurement": _ORANGE, "population": _BLUE, "none": _GRAY}
# The first of these columns that the results have is the selection criterion.
_SCORE_LABELS = {
    "adjustedDistance": "adjusted distance",
    "targetRisk": "ranking score",
    "validationLoss": "validation loss",
    "cvLoss": "cross-validated loss",
    "trainingLoss": "training loss",
}
_MAX_TICK_LABELS, _MAX_PATH_FEATURES = 24, 8
_FIGURE_WIDTH = 9  # in inches
_CALIBRATION_POINTS, _LABELS_PER_CALIBRATION_POINT = 10, 25
_STYLE: Any = {
    "text.parse_math": False,  # render dollar signs in feature names literally
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser's fonts render the text
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
}
_STYLE_LOCK = threading.Lock()
_SHIFT_AXIS_LABEL = "shift, in the source's standard deviations"


@contextmanager
def _apply_style() -> Iterator[None]:
    """Set `_STYLE` inside the block, as Matplotlib has no settings per figure.

    With `rc_context`, overlapping threads would restore each other's values, and revert the user's other changes.
    """
    with _STYLE_LOCK:
        original = {name: rcParams[name] for name in _STYLE}
        rcParams.update(_STYLE)
        try:
            yield
        finally:
            rcParams.update(original)


def render_image(plot_function: Callable[..., None], *plot_arguments: Any) -> str:
    """Return the figure that `plot_function` draws from `plot_arguments`, as an SVG data URL."""
    with _apply_style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure, file = Figure(figsize=(_FIGURE_WIDTH, 3.4), layout="constrained"), io.BytesIO()
        plot_function(figure, *plot_arguments)
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def plot_held_out_predictions(
    figure: Figure, panels: Sequence[tuple[str, Array]], classes: Sequence[str]
) -> None:
    """Plot predicted against actual labels. Each of `panels` is a title and rows of (predicted, actual, count)."""
    column_count = min(len(panels), 2 if len(classes) > 4 else 3)
    row_count = -(-len(panels) // column_count)
    figure.set_figheight(row_count * (3 if column_count == 3 or len(classes) == 2 else 4))
    all_values = np.concatenate([pairs[:, :2].ravel() for _, pairs in panels])
    for index, (title, pairs) in enumerate(panels):
        axes, (predicted, actual, counts) = figure.add_subplot(row_count, column_count, index + 1), pairs.T
        if classes:
            _plot_confusion_matrix(axes, build_confusion_matrix(pairs, len(classes)), classes)
        else:
            axes.plot(*[[all_values.min(), all_values.max()]] * 2, color=_GRAY, lw=1)
            marker_sizes = np.maximum(counts * min(16, 120 / counts.max()), 3)
            axes.scatter(actual, predicted, marker_sizes, color=_BLUE, alpha=0.55, lw=0)
            axes.locator_params(nbins=5)
        axes.set(title=title, xlabel="actual", ylabel="predicted", box_aspect=1)


def _plot_confusion_matrix(axes: Axes, matrix: Array, classes: Sequence[str]) -> None:
    fractions = matrix / np.maximum(matrix.sum(0), 1e-300)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1.6, origin="lower")
    if len(classes) <= _MAX_TICK_LABELS:
        names = [truncate_text(name, 14) for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=90 if sum(map(len, names)) > 28 else 0)
        axes.set_yticks(range(len(names)), names)
    if len(classes) <= _MAX_TICK_LABELS / 2:
        for row, column in np.argwhere((matrix > 0) | (len(classes) == 2)).tolist():
            axes.text(column, row, f"{matrix[row, column]:,.0f}", ha="center", va="center", fontsize=9)


def plot_class_curves(
    figure: Figure,
    curves: Sequence[tuple[str, ClassCurve]],
    points: Sequence[tuple[str, float, float]],
    is_binary: bool,
) -> None:
    """Plot the ROC, precision-recall and calibration curves of each named curve.

    `points` are the name, recall and precision of each threshold to mark on the first curve. If `is_binary`, that
    curve also gets error bars and the precision of a random classifier.
    """
    roc_axes, precision_axes, calibration_axes = figure.subplots(1, 3)
    max_frequency = 0.0
    for index, (name, curve) in enumerate(curves):
        color = _BLUE if index == 0 else f"C{index}"
        label = f"{_format_legend_label(name)}: AUC {curve.auc:.2f}"
        roc_axes.plot(
            [*curve.false_positive_rate, 0], [*curve.recall, 0], color=color, label=label, clip_on=False
        )
        is_defined = curve.recall > 0
        precision_axes.plot(curve.recall[is_defined], curve.precision[is_defined], color=color, clip_on=False)
        label_count = (curve.positives + curve.negatives).sum()
        point_count = np.clip(
            label_count // (_LABELS_PER_CALIBRATION_POINT * len(curves)), 3, _CALIBRATION_POINTS
        )
        predicted, observed, weights = curve.compute_calibration(int(point_count))
        calibration_axes.plot(predicted, observed, "o-", color=color, lw=1, ms=4, clip_on=False)
        if is_binary and index == 0:
            half_widths = 2 * np.sqrt(predicted * (1 - predicted) / weights)
            calibration_axes.vlines(
                predicted, observed - half_widths, observed + half_widths, color, alpha=0.4
            )
        max_frequency = max(max_frequency, predicted.max(), observed.max())

    prevalence = curves[0][1].prevalence
    for (name, recall, precision), marker in zip(points, "os", strict=False):
        style: Any = {"color": "white", "mec": "black", "ms": 7, "clip_on": False, "zorder": 4}
        false_positive_rate = recall * prevalence * (1 / precision - 1) / (1 - prevalence)
        roc_axes.plot(false_positive_rate, recall, marker, label=name, **style)
        precision_axes.plot(recall, precision, marker, **style)
    for axes in (roc_axes, calibration_axes):
        axes.plot([0, 1], [0, 1], "--", color=_GRAY, lw=1, zorder=1)
    if is_binary:
        precision_axes.axhline(prevalence, color=_GRAY, ls="--", lw=1)

    calibration_limit = min(1.15 * max_frequency, 1)
    for axes, title, x_label, y_label, limit in [
        (roc_axes, "ROC", "false positive rate", "recall", 1),
        (precision_axes, "precision–recall", "recall", "precision", 1),
        (calibration_axes, "calibration", "predicted probability", "observed frequency", calibration_limit),
    ]:
        axes.set(title=title, xlabel=x_label, ylabel=y_label, xlim=(0, limit), ylim=(0, limit), box_aspect=1)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
            axis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    handles = roc_axes.get_legend_handles_labels()[0]
    column_count = 2 if len(handles) == 4 else 3
    figure.set_figheight(3.1 + 0.25 * -(-len(handles) // column_count))
    figure.legend(handles=handles, loc="outside lower center", ncols=column_count, frameon=False)


def plot_domain_distances(figure: Figure, table: pd.DataFrame) -> None:
    """Plot each domain's distance from the source. Domains are labeled only if there are few."""
    axes, ranks = figure.subplots(), np.arange(len(table)) + 1
    has_tick_labels = len(table) <= _MAX_TICK_LABELS
    colors = table["shift"].map(_SHIFT_COLORS).tolist()
    if has_tick_labels:
        figure.set_figheight(1.3 + 0.24 * len(table))
        axes.barh(ranks, table["distance"], color=colors)
        axes.set_yticks(ranks, [truncate_text(name) for name in table["name"]])
    else:
        axes.scatter(table["distance"], ranks, 12, colors, lw=0)
        axes.set_ylabel("domains, the farthest first")
    noise_markers = axes.plot(
        table["noise"], ranks, "|", color="black", ms=9 if has_tick_labels else 2, label="sampling noise"
    )
    axes.set(xlabel="distance from the source", xlim=(0, max(1, axes.get_xlim()[1])))
    axes.invert_yaxis()
    _add_legend(
        axes,
        [
            *(
                Patch(color=_SHIFT_COLORS[shift], label=SHIFT_LABELS[shift])
                for shift in table["shift"].unique()
            ),
            *noise_markers,
        ],
    )


def plot_spectrum_shift(figure: Figure, spectrum: SpectrumGroup, shifts: Sequence[tuple[str, Array]]) -> None:
    """Plot each named shift of `shifts`, in the source's standard deviations, along `spectrum`."""
    axes = figure.subplots()
    axes.axhspan(-1, 1, color=_GRAY, alpha=0.15, lw=0)
    for name, shift in shifts:
        axes.plot(spectrum.points, shift[spectrum.indices], lw=1.2, label=_format_legend_label(name))
    axes.set(xlabel=spectrum.axis, ylabel=_SHIFT_AXIS_LABEL.replace("'s ", "'s\n"))
    _add_legend(axes, axes.lines)


def plot_feature_shift(
    figure: Figure, feature_indices: Array, feature_names: Array, shifts: Sequence[tuple[str, Array]]
) -> None:
    """Plot each named shift of `shifts`, in the source's standard deviations, for the `feature_indices`."""
    axes, y_positions = figure.subplots(), np.arange(len(feature_indices))
    figure.set_figheight(max(1.2 + 0.24 * len(feature_indices), 0.4 + 0.25 * len(shifts)))
    axes.axvspan(-1, 1, color=_GRAY, alpha=0.15, lw=0)
    for name, shift in shifts:
        axes.plot(shift[feature_indices], y_positions, "o", alpha=0.8, label=_format_legend_label(name))
    axes.set_yticks(y_positions, [truncate_text(name, 34) for name in feature_names[feature_indices]])
    axes.set(xlabel=_SHIFT_AXIS_LABEL, ylim=(len(y_positions) - 0.5, -0.5))
    axes.grid(axis="y", alpha=0.3)
    _add_legend(axes, axes.lines)


def plot_spectrum_coefficients(
    figure: Figure, spectrum: SpectrumGroup, means: Array, panels: Mapping[str, Array]
) -> None:
    """Plot coefficients along `spectrum`. Each of `panels` has a row for the source, then one per domain."""
    figure.set_figheight(1.6 + 2 * len(panels) ** 0.8)
    mean_axes, *panel_axes = figure.subplots(
        1 + len(panels), sharex=True, height_ratios=[0.4, *[1] * len(panels)]
    )
    mean_axes.plot(spectrum.points, means[spectrum.indices], color=_GRAY, lw=1.2)
    mean_axes.set_ylabel("source's\nmean")
    for axes, (name, coefficients) in zip(panel_axes, panels.items(), strict=True):
        source_coefficients, domain_coefficients = np.split(coefficients[:, spectrum.indices], [1])
        axes.axhline(0, color=_GRAY, lw=0.6)
        axes.fill_between(
            spectrum.points,
            source_coefficients[0],
            step="mid",
            color=_BLUE,
            lw=0.4,
            zorder=3,
            label="the source's",
        )
        if len(domain_coefficients):
            limits = domain_coefficients.min(0), domain_coefficients.max(0)
            axes.fill_between(
                spectrum.points, *limits, step="mid", color=_ORANGE, alpha=0.4, lw=0, label="domains' range"
            )
        axes.set(ylabel="coefficient", title=truncate_text(name, 60))
    if len(domain_coefficients):
        _add_legend(panel_axes[0], panel_axes[0].collections)
    panel_axes[-1].set_xlabel(spectrum.axis)


def plot_candidate_scores(figure: Figure, results: pd.DataFrame) -> None:
    """Plot the selection criterion of each candidate in `results` against its penalty, with one line per path."""
    axes = figure.subplots()
    score_column = next(name for name in _SCORE_LABELS if name in results)
    results = results.assign(
        path=_assign_path_ids(results),
        x=_to_log_scale(_get_penalties(results)),
        y=_to_log_scale(results[score_column]),
    )
    for _, path in results.sort_values("index").groupby("path"):
        is_chosen = path["selected"].any()
        color = _ORANGE if is_chosen else _BLUE if path["gamma1"].any() else _GRAY
        axes.plot(
            path["x"],
            path["y"],
            ".-",
            color=color,
            lw=2 if is_chosen else 1,
            ms=3,
            alpha=1 if is_chosen else 0.5,
            zorder=3 if is_chosen else 2,
        )
    handles = [
        Line2D([], [], color=color, label=label)
        for color, label in [(_GRAY, "supervised"), (_BLUE, "semi-supervised"), (_ORANGE, "chosen path")]
        if any(line.get_color() == color for line in axes.lines)
    ]
    if "admissible" in results:
        inadmissible = results[~results["admissible"]]
        handles += axes.plot(
            inadmissible["x"],
            inadmissible["y"],
            "x",
            color=_RED,
            ms=4,
            label=f"ruled out by TRI ({len(inadmissible)})",
        )
    selected = results[results["selected"]]
    handles += axes.plot(
        selected["x"], selected["y"], "*", color=_ORANGE, mec="black", ms=15, zorder=5, label="chosen"
    )
    _format_penalty_axis(axes)
    axes.set_ylabel(_SCORE_LABELS[score_column])
    _format_log_axis(axes.yaxis)
    _add_legend(axes, handles)


def plot_regularization_path(
    figure: Figure,
    results: pd.DataFrame,
    coefficients: Array,
    standard_deviations: Array,
    feature_names: Array,
) -> None:
    """Plot the largest effects along the chosen path, each for the output in which it is largest.

    `coefficients` has the shape `results` × outputs × features.
    """
    axes, path_ids = figure.subplots(), _assign_path_ids(results)
    path = results[path_ids == path_ids[results["selected"]].iloc[0]].sort_values("index")
    log_penalties, chosen_index = _to_log_scale(_get_penalties(path)), int(path["selected"].argmax())
    effect_sizes = abs(coefficients[path.index[chosen_index]]) * standard_deviations
    feature_indices = np.argsort(-effect_sizes.max(0), kind="stable")[:_MAX_PATH_FEATURES]
    for index in feature_indices:
        effects = (
            coefficients[path.index, effect_sizes[:, index].argmax(), index] * standard_deviations[index]
        )
        axes.plot(log_penalties, effects, ".-", ms=3, label=_format_legend_label(feature_names[index]))
    _add_legend(axes, axes.lines)
    axes.axvline(log_penalties[chosen_index], color=_ORANGE, ls="--")
    # Limit the y-axis to ±4 × `max_effect`, because weakly penalized coefficients can be much larger.
    if max_effect := effect_sizes.max():
        axes.set_ylim(*np.clip(axes.get_ylim(), -4 * max_effect, 4 * max_effect))
    _format_penalty_axis(axes)
    axes.set_ylabel("effect")


def _assign_path_ids(results: pd.DataFrame) -> pd.Series:
    """Return each candidate's path ID. A sequence that interleaves λ2 / λ1 ratios has one path per ratio."""
    ratios = results.assign(ratio=(results["lambda2"] / results["lambda1"]).map("{:.6g}".format))
    path_lengths = ratios.groupby(["sequence", "ratio"])["ratio"].transform("size")
    ratios["ratio"] = ratios["ratio"].where(path_lengths.groupby(ratios["sequence"]).transform("min") > 1, "")
    return ratios.groupby(["sequence", "ratio"]).ngroup()


def _get_penalties(results: pd.DataFrame) -> pd.Series:
    return results["lambda1"].where(results["lambda1"] > 0, results["lambda2"])


def _format_penalty_axis(axes: Axes) -> None:
    axes.set_xlabel("penalty (λ1, or λ2 where λ1 is 0)")
    _format_log_axis(axes.xaxis)
    axes.invert_xaxis()


def _to_log_scale(values: pd.Series) -> Array:
    """Return log10 of `values`, with 0 mapped to a decade below the smallest positive value."""
    floor = values[values > 0].min() / 10 if (values > 0).any() else 1.0
    return np.log10(np.maximum(values.to_numpy(), floor))


def _format_log_axis(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(8, integer=True))
    # In a narrow range, adjacent tick labels differ only after the third significant digit.
    digits = max(3, 1 - int(np.floor(np.log10(np.ptp(axis.get_view_interval()) / 4))))
    axis.set_major_formatter(lambda exponent, _: format_number(10**exponent, digits))


def _add_legend(axes: Axes, handles: Sequence[Any]) -> None:
    axes.legend(handles=list(handles), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _format_legend_label(name: str) -> str:
    # The leading space keeps Matplotlib from omitting labels that start with _.
    return f" {truncate_text(name, 34)}"

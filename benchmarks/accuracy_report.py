"""The accuracy benchmark's tables, in Markdown."""

import numpy as np
import pandas as pd
from accuracy_tasks import FEW_LABELS, LABEL_COUNTS, STRATIFIED

# The data sets that were excluded from the development of the ensemble.
HELD_OUT_DATASETS = (
    *("sugarcane", "ames", "purpleair", "raman2", "milk", "forages", "nmes"),
    *("office_surf", "heart", "digits_fewlabel", "har_phone", "crc_microbiome", "landsat", "news_basehock"),
)
PROBLEM_TASKS = {
    "Regression": ["regression"],
    "Classification": ["classification", "multiclass"],
    "Poisson regression": ["count"],
}
S2SPARK_METHODS = ("auto", "specified", "adapt")
SHIFT_TYPES = ("measurement", "population", "unknown", "none", FEW_LABELS, STRATIFIED)


class ErrorTable:
    """One problem type's errors: a row for each task and seed, and a column for each (labels, method).

    Each method is compared with the supervised search on the seeds that it ran on.
    """

    def __init__(self, results, has_classes, value="error"):
        self.runs = results.pivot_table(value, ["name", "shift", "seed"], ["labels", "method"], sort=False)
        self.has_classes = has_classes

    def get_means(self, column):
        """Return each task's mean error with the method `column`, and the supervised search's."""
        pair = pd.DataFrame({"error": self.runs[column], "supervised": self.runs[column[0], "supervised"]})
        return pair.dropna().groupby(["name", "shift"], sort=False).mean()

    def compute_relative_errors(self, column):
        """Return errors relative to the supervised search: a difference for classification, else a ratio."""
        means = self.get_means(column)
        return means.error - means.supervised if self.has_classes else means.error / means.supervised

    def average_error(self, column, tasks):
        means = self.get_means(column).loc[tasks]
        if self.has_classes:
            return means.error.mean() / means.supervised.mean()
        return np.exp(np.log(means.error / means.supervised).mean())

    def format_error(self, value):
        return "" if np.isnan(value) else f"{value:+.1f}" if self.has_classes else f"{value:.2f}"

    def find_best_baseline(self, label_count, tasks):
        """Return the column of the best baseline method that ran on all `tasks`, or None."""
        columns = [
            key
            for key in self.runs
            if key[0] == label_count
            and key[1] not in (*S2SPARK_METHODS, "supervised")
            and tasks.isin(self.get_means(key).index).all()
        ]
        return min(columns, key=lambda key: self.average_error(key, tasks), default=None)

    def list_tasks(self, column, shift, is_held_out):
        tasks = self.get_means(column).index if column in self.runs else self.runs.index[:0].droplevel("seed")
        return tasks[[task_shift == shift and ("†" in name or not is_held_out) for name, task_shift in tasks]]

    def compare_with_best_baseline(self, column, tasks):
        """Return the mean and worst relative errors of `column`, and those of the best baseline method."""
        if not len(tasks):
            return ""
        cells, baseline = [], self.find_best_baseline(column[0], tasks)
        for key in filter(None, [column, baseline]):
            worst = self.format_error(self.compute_relative_errors(key)[tasks].max())
            cells.append(f"{self.average_error(key, tasks):.2f} ({worst})")
        return " / ".join(cells) + (f" {baseline[1]}" if baseline else "")

    def summarize_shifts(self, problem, is_held_out):
        """Yield a row for each shift type, with a cell for each setting."""
        columns = [(0, "auto"), (0, "specified"), (0, "adapt"), *((count, "auto") for count in LABEL_COUNTS)]
        for shift in SHIFT_TYPES:
            if task_count := len(self.list_tasks(columns[0], shift, is_held_out)):
                cells = [
                    self.compare_with_best_baseline(column, self.list_tasks(column, shift, is_held_out))
                    for column in columns
                ]
                yield [problem, shift, task_count, *cells]

    def tabulate_tasks(self):
        """Return a header, and a row for each task with s2spark's errors and its best baseline method's."""
        columns = [key for key in sorted(self.runs) if key[1] in S2SPARK_METHODS]
        values = pd.concat([self.compute_relative_errors(key) for key in columns], axis=1)
        supervised, rows = self.get_means((0, "auto")).supervised, []
        for task in supervised.index:
            cells = list(map(self.format_error, values.loc[task]))
            for label_count in (0, LABEL_COUNTS[-1]):
                key = self.find_best_baseline(label_count, pd.MultiIndex.from_tuples([task]))
                cells.append(
                    f"{self.format_error(self.compute_relative_errors(key)[task])} {key[1]}" if key else ""
                )
            rows.append([*task, f"{supervised[task]:.3g}", *cells])
        names = [f"{method} ({label_count})" if label_count else method for label_count, method in columns]
        return ["Task", "Shift", "Supervised", *names, "Best baseline", f"… ({LABEL_COUNTS[-1]})"], rows


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")


def print_report(results):
    run_columns = ["file", "source", "target", "shift", "seed"]
    results = results.merge(results.loc[results.method == "auto", run_columns].drop_duplicates())
    marks = results.file.str.startswith(HELD_OUT_DATASETS).map({True: "†", False: ""})
    domain_names = results.source.str.replace("|", "+") + " → " + results.target
    results = results.assign(name=results.file.str.split(".").str[0] + marks + ": " + domain_names)
    tables = {
        problem: ErrorTable(rows, has_classes=problem == "Classification")
        for problem, task_types in PROBLEM_TASKS.items()
        if len(rows := results[results.task.isin(task_types)])
    }
    header = ["Problem", "Shift", "Tasks", "Default", "With `shift`", "By `adapt`"]
    header += [f"{label_count} labels" for label_count in LABEL_COUNTS]
    for title, is_held_out in {"Held-out tasks": True, "All tasks": False}.items():
        rows = [
            row for problem, table in tables.items() for row in table.summarize_shifts(problem, is_held_out)
        ]
        print_table(title, header, rows)
    for problem, table in tables.items():
        print_table(problem, *table.tabulate_tasks())
    if "Classification" in tables:
        losses = ErrorTable(results[results.logLoss.notna()], True, "logLoss")
        rows = [
            [method, label_count, *losses.get_means((label_count, method)).mean().round(2)]
            for label_count, method in losses.runs
            if method in S2SPARK_METHODS
        ]
        print_table("Mean log-loss", ["Method", "Labels", "Adapted", "Supervised"], rows)

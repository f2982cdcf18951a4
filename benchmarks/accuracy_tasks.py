"""The accuracy benchmark's tasks, the sampling of their rows, and the results file."""

import argparse
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

MAX_TARGET_ROWS, FOLD_COUNT = 500, 5
# Target label counts. Each requires at least twice that number of target rows.
LABEL_COUNTS = 5, 20
FEW_LABELS = "few labels"  # the `shift` of a task whose labeled and target rows come from one domain
STRATIFIED = "stratified"  # the `shift` of a task with an equal labeled row count per class
UNSHIFTED = FEW_LABELS, STRATIFIED
WHOLE_TARGET_FILES = ("debian_minilm",)
KEY_COLUMNS = ["task", "file", "source", "target", "shift"]
RESULTS_HELP = "a CSV file that stores each run, from which a later call resumes"


class TaskData(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    target: np.ndarray  # shuffled, so that the first rows are a random sample to label
    truth: np.ndarray
    label_counts: list[int]  # the numbers of target labels to evaluate each method with


def has_classes(task):
    return task.task in ("classification", "multiclass")


@cache
def read_table(path):
    return pd.read_csv(path)


def read_tasks(data_directory, prefixes):
    """Return the rows of tasks.csv whose file names have one of `prefixes`."""
    tasks = pd.read_csv(data_directory / "tasks.csv")
    return tasks[tasks.file.str.startswith(tuple(prefixes))]


def list_tasks(data_directory, prefixes):
    """Return the tasks of the files that have one of `prefixes`, and a few-label task for each classification file."""
    tasks = list(read_tasks(data_directory, prefixes).itertuples())
    for task in list({task.file: task for task in tasks if has_classes(task)}.values()):
        table = read_table(data_directory / task.file)
        domain = table.domain.value_counts().sort_index().idxmax()
        label_count = max(30, 6 * table.label.nunique())
        tasks.append(
            task._replace(source=domain, target=domain, labeled=label_count, paired=1, shift=FEW_LABELS)
        )
        if task.file.startswith(WHOLE_TARGET_FILES):
            tasks.append(task._replace(shift=STRATIFIED))
    return tasks


def draw_task_data(data_directory, task, seed):
    table, random = read_table(data_directory / task.file), np.random.default_rng(seed)
    if has_classes(task):
        table = table.assign(label=np.unique(table.label, return_inverse=True)[1])
    source, target = (
        table[table.domain.isin(domains.split("|"))].drop(columns="domain").to_numpy(float)
        for domains in (task.source, task.target)
    )
    labeled_indices, scored_indices = (
        random.permutation(len(source))[: task.labeled],
        random.permutation(len(target)),
    )
    if task.shift == STRATIFIED:
        order = random.permutation(len(source))
        ranks = pd.Series(source[order, 0]).groupby(source[order, 0]).cumcount()
        labeled_indices = order[np.argsort(ranks, kind="stable")[: task.labeled]]
    if task.paired:
        scored_indices = scored_indices[~np.isin(scored_indices, labeled_indices)]
    if not task.file.startswith(WHOLE_TARGET_FILES) or task.shift == FEW_LABELS:
        scored_indices = scored_indices[:MAX_TARGET_ROWS]
    source, target = source[labeled_indices], target[scored_indices]
    label_counts = (
        [] if task.shift in UNSHIFTED else [count for count in LABEL_COUNTS if len(target) >= 2 * count]
    )
    if has_classes(task):  # adaptation rejects a class index above the source's maximum
        label_counts = [count for count in label_counts if target[:count, 0].max() <= source[:, 0].max()]
    return TaskData(source[:, 1:], source[:, 0], target[:, 1:], target[:, 0], label_counts)


def compute_errors(task, predictions, truth):
    """Return (RMSE, NaN), or for probabilities of shape (rows, classes), (error rate in %, log-loss)."""
    if not has_classes(task):
        return np.sqrt(np.mean((predictions - truth) ** 2)), np.nan
    truth = truth.astype(int)
    predictions = np.pad(predictions, [(0, 0), (0, max(truth.max() + 1 - predictions.shape[1], 0))])
    true_class_probabilities = np.maximum(predictions[np.arange(len(truth)), truth], 1e-15)
    return 100 * np.mean(predictions.argmax(1) != truth), -np.log(true_class_probabilities).mean()


def build_parser(description, seed_count=5, has_results_file=True):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    if has_results_file:
        parser.add_argument("results", type=Path, help=RESULTS_HELP)
    parser.add_argument("--seeds", type=int, default=seed_count)
    parser.add_argument(
        "--files", nargs="+", default=[""], help="only the files whose names have these prefixes"
    )
    return parser


def collect_results(args, tasks, evaluate_task):
    """Return a table of the records that `evaluate_task(task, seed)` yields, with each run's keys.

    If `args.results` is a path, its runs are not repeated, and the new ones are appended to it.
    """
    key_columns, tables, completed_keys = [*KEY_COLUMNS, "seed"], [], set()
    if args.results and args.results.exists():
        tables.append(pd.read_csv(args.results))
        completed_keys = set(tables[0].set_index(key_columns).index)
    for seed, task in product(range(args.seeds), tasks):
        keys = {name: getattr(task, name) for name in KEY_COLUMNS} | {"seed": seed}
        if tuple(keys.values()) not in completed_keys:
            tables.append(pd.DataFrame([keys | record for record in evaluate_task(task, seed)]))
            if args.results:
                tables[-1].to_csv(args.results, mode="a", header=not args.results.exists(), index=False)
    return pd.concat(tables, ignore_index=True)


def run_tasks(args, predict):
    """Run each task and seed that the CSV file `args.results` lacks, and append its errors.

    `predict(task, rows, seed)` yields (method, target labels, predictions). The labeled rows are not scored.
    """

    def evaluate_task(task, seed):
        rows = draw_task_data(args.data_directory, task, seed)
        for method, label_count, predictions in predict(task, rows, seed):
            error, log_loss = compute_errors(task, predictions[label_count:], rows.truth[label_count:])
            yield {"method": method, "labels": label_count, "error": error, "logLoss": log_loss}

    collect_results(args, list_tasks(args.data_directory, args.files), evaluate_task)

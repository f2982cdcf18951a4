"""Simulate a year of monthly `adapt` calls on real data, with one change of instrument, without Spark.

    python benchmarks/monthly_updates.py DIRECTORY [--seeds 10] [--labels 4] [--files NAME …]

DIRECTORY is as for accuracy.py. The source is labeled on one instrument. Each month adds up to 60 rows of the
target, a few of them labeled; from month 5 they come from another instrument. Each month's model is scored on rows
whose labels it is never given, and compared with one fit on all the rows and labels since the
instrument last changed.
"""

from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
from accuracy_report import print_table
from accuracy_tasks import build_parser, read_table
from local_models import adapt_to_block, build_target_block, evaluate_model, fit_adapter

MONTH_COUNT, CHANGE_MONTH, BATCH_ROWS, TEST_ROWS = 12, 5, 60, 300


class Scenario(NamedTuple):
    file: str
    task: str
    source: str
    first_target: str
    second_target: str
    source_rows: int
    is_paired: bool  # whether row i is the same sample in every domain


SCENARIOS = [
    Scenario("wheat_idrc2016", "regression", "A1", "A2", "B4", 80, True),
    Scenario("wheat_idrc2016", "regression", "B4", "A3", "A4", 80, True),
    Scenario("shootout", "regression", "inst1", "inst1", "inst2", 135, True),
    Scenario("gas_ethanol", "regression", "batch1", "batch3", "batch6", 80, False),
    Scenario("milk_protein", "regression", "week1", "week1", "week7_8", 60, False),
    Scenario("purpleair_pm25", "regression", "s16317", "s6008", "s51867", 150, False),
    Scenario("bike_season", "count", "spring", "summer", "winter", 300, False),
    Scenario("twin_gas_type", "multiclass", "B1", "B2", "B3", 100, False),
    Scenario("cytof_cd8", "classification", "p1_day1", "p1_day2", "p2_day1", 100, False),
]


def adapt_model(adapter, earlier_model, rows, is_labeled):
    """Return one domain's model after `rows` (label, features). The domain is new if `earlier_model` is None."""
    return adapt_to_block(adapter, build_target_block(rows[:, 1:], rows[:, 0], is_labeled), earlier_model)


def simulate_year(data_directory, scenario, seed, labels_per_month):
    """Yield each month's metrics."""
    table, random = read_table(data_directory / f"{scenario.file}.csv.gz"), np.random.default_rng(seed)
    if "class" in scenario.task:
        table = table.assign(label=np.unique(table.label, return_inverse=True)[1])
    domains = {name: rows.drop(columns="domain").to_numpy(float) for name, rows in table.groupby("domain")}
    source_indices = random.permutation(len(domains[scenario.source]))[: scenario.source_rows]
    source = domains[scenario.source][source_indices]
    adapter = fit_adapter(scenario, SimpleNamespace(features=source[:, 1:].copy(), labels=source[:, 0]), seed)
    # A saved model has no source rows.
    adapter = replace(adapter, source=replace(adapter.source, rows=None), fingerprints=())
    fitted_model = None
    for name, months in [
        (scenario.first_target, range(1, CHANGE_MONTH)),
        (scenario.second_target, range(CHANGE_MONTH, MONTH_COUNT + 1)),
    ]:
        indices = random.permutation(len(domains[name]))
        if scenario.is_paired or name == scenario.source:
            indices = indices[~np.isin(indices, source_indices)]
        labeled, unlabeled = np.split(indices, [labels_per_month * len(months)])
        test_rows, batches = domains[name][unlabeled[:TEST_ROWS]], []
        for month, new_labeled in zip(months, np.split(labeled, len(months)), strict=True):
            batches.append(
                np.append(new_labeled, random.permutation(unlabeled)[: BATCH_ROWS - labels_per_month])
            )
            fitted_model = adapt_model(
                adapter, fitted_model, domains[name][batches[-1]], np.isin(batches[-1], labeled)
            )
            all_rows = np.unique(np.concatenate(batches))
            reference = adapt_model(adapter, None, domains[name][all_rows], np.isin(all_rows, labeled))
            metrics, reference_metrics = (
                evaluate_model(model, test_rows[:, 1:], test_rows[:, 0])
                for model in (fitted_model, reference)
            )
            yield {"month": month, "covered": np.nan, **metrics, "reference": reference_metrics["error"]}


def main():
    parser = build_parser(__doc__, seed_count=10, has_results_file=False)
    parser.add_argument("--labels", type=int, default=4, help="the label count of each month")

    args, rows = parser.parse_args(), []
    for scenario in (scenario for scenario in SCENARIOS if scenario.file.startswith(tuple(args.files))):
        results = pd.DataFrame(
            [
                row
                for seed in range(args.seeds)
                for row in simulate_year(args.data_directory, scenario, seed, args.labels)
            ]
        )
        means = results.groupby("month").mean()
        errors = means.error[[1, CHANGE_MONTH - 1, CHANGE_MONTH, 8, MONTH_COUNT]]
        rows.append(
            [
                f"{scenario.file}: {scenario.source} → {scenario.first_target}, {scenario.second_target}",
                *errors.map("{:.3g}".format),
                f"{means.error[MONTH_COUNT] / means.reference[MONTH_COUNT]:.2f}",
                f"{means.expected.mean() / means.error.mean():.2f}",
                f"{means.covered.mean():.0f}",
            ]
        )
    columns = [
        "Data",
        "Month 1",
        "4",
        "5",
        "8",
        "12",
        "12, relative to one fit",
        "Estimated / true error",
        "Covered, %",
    ]
    print_table("The error by month", columns, rows)


if __name__ == "__main__":
    main()

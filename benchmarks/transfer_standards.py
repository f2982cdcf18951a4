"""Compare transfer standards with subtracting their mean difference, on the paired tasks, without Spark.

    python benchmarks/transfer_standards.py DIRECTORY [--seeds 5] [--standards 5] [--files NAME …] [--cache DIRECTORY]

DIRECTORY is as for accuracy.py. The tasks are its paired ones whose source and target differ. For each seed, a few
samples that are not among the labeled ones are scanned on both instruments, with no label. The target is all other
samples, or the lot whose labels are in their top third. Every method starts from the same supervised search.
"One wrong" replaces one reference scan with another sample's. "Next lot" calibrates by the standards alone, then adapts
to the target in a second call.
"""

import pickle
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
from accuracy_report import print_table
from accuracy_tasks import MAX_TARGET_ROWS, build_parser, read_table, read_tasks
from local_models import COVERAGE, adapt_to_block, fit_adapter

from s2spark.core.adaptation.domain_statistics import UNLABELED_ROW, Sampling
from s2spark.core.calibration_transfer import ReferenceDomain
from s2spark.core.data.blocks import Block
from s2spark.core.data.paired_scans import PairedScans

HELD_OUT_FILES = ("sugarcane", "raman2")  # data sets whose results are reported separately
METHODS = ["supervised", "no standards", "standards", "one wrong", "next lot"]


def load_adapter(task, source_rows, seed, cache_directory):
    """Return the adapter of the supervised search, from `cache_directory` if it is given and has it."""
    path = cache_directory and cache_directory / f"{task.file}-{task.source}-{seed}.pickle"
    if path and path.exists():
        return pickle.loads(path.read_bytes())
    adapter = fit_adapter(
        task, SimpleNamespace(features=source_rows[:, 1:].copy(), labels=source_rows[:, 0]), seed
    )
    if path:
        path.write_bytes(pickle.dumps(adapter))
    return adapter


def adapt_model(adapter, features, reference_scans=None, earlier_model=None):
    """Return the model of the unlabeled rows `features`, whose first rows are the samples of `reference_scans`."""
    block, sampling = Block.from_arrays(features.copy()), Sampling()
    block = replace(block, roles=np.full(len(block), UNLABELED_ROW), pairs=np.arange(len(block)))
    adapter = replace(adapter, fingerprints=())
    if reference_scans is not None:
        sampling = Sampling(standards=np.arange(len(reference_scans)))
        scans = PairedScans.from_rows(sampling.standards, reference_scans.copy())
        reference = ReferenceDomain(scans, adapter.source.baseline, adapter.reference.profile.errors)
        adapter = replace(adapter, references={None: [reference]})
    return adapt_to_block(adapter, block, earlier_model, sampling)


def evaluate_task(args, task, seed):
    """Yield one record for each lot: every method's RMSE, and the estimated error and coverage with standards."""
    table, random = read_table(args.data_directory / task.file), np.random.default_rng(seed)
    source, target = (
        table[table.domain == name].drop(columns="domain").to_numpy(float)
        for name in (task.source, task.target)
    )
    order = random.permutation(len(source))
    labeled, standards, target_indices = np.split(order, [task.labeled, task.labeled + args.standards])
    adapter = load_adapter(task, source[labeled], seed, args.cache)
    reference_scans, scans = source[standards, 1:], target[standards, 1:]
    target_indices = target_indices[:MAX_TARGET_ROWS]
    mismatched_scans = np.vstack([source[labeled[:1], 1:], reference_scans[1:]])
    standards_only = adapt_model(adapter, scans, reference_scans)
    is_high = target[target_indices, 0] >= np.quantile(target[target_indices, 0], 2 / 3)
    for lot, indices in [("all", target_indices), ("high", target_indices[is_high])]:
        features, labels = target[indices, 1:], target[indices, 0]
        rows = np.vstack([scans, features])
        model = adapt_model(adapter, rows, reference_scans)
        result = model.predict(features, coverage=COVERAGE)
        later_model = adapt_model(adapter, features, earlier_model=standards_only)
        predictions = {
            "mean difference": model.baseline(features - (scans - reference_scans).mean(0))[:, 0],
            "supervised": model.baseline(features)[:, 0],
            "standards": result.prediction,
            "next lot": later_model.predict(features).prediction,
        }
        if not args.quick:
            predictions["no standards"] = adapt_model(adapter, rows).predict(features).prediction
            predictions["one wrong"] = (
                adapt_model(adapter, rows, mismatched_scans).predict(features).prediction
            )
        yield {
            "task": f"{task.file.removesuffix('.csv.gz')}: {task.source} → {task.target}",
            "lot": lot,
            **{name: np.sqrt(np.mean((values - labels) ** 2)) for name, values in predictions.items()},
            "kept": bool(later_model.table["numStandards"][0]),
            "estimated": model.profiles[0].errors.expected,
            "covered": 100 * np.mean((result.lower <= labels) & (labels <= result.upper)),
        }


def print_results(title, results):
    """Print each task's means over the seeds, with errors relative to the mean difference's, and their mean."""
    means = results.drop(columns="lot").groupby("task", sort=False).mean()
    ratios = means.filter(METHODS).div(means["mean difference"], axis=0)
    ratios["estimated / true"] = means["estimated"] / means["standards"]
    rows = [
        [
            name,
            f"{means['mean difference'][name]:.3g}",
            *row.map("{:.2f}".format),
            f"{means['covered'][name]:.0f}",
        ]
        for name, row in ratios.iterrows()
    ]
    geometric_means = np.exp(np.log(ratios).mean()).map("{:.2f}".format)
    rows.append(["Geometric mean", "", *geometric_means, f"{means['covered'].mean():.0f}"])
    print_table(title, ["Task", "mean difference, RMSE", *ratios.columns, "covered, %"], rows)
    print(f"\nThe next lot kept the standards in {results['kept'].sum()} of {len(results)} runs.")


def main():
    parser = build_parser(__doc__, has_results_file=False)
    parser.add_argument("--standards", type=int, default=5)

    parser.add_argument(
        "--cache", type=Path, help="an existing directory that stores the supervised searches"
    )
    parser.add_argument("--quick", action="store_true", help='omit "no standards" and "one wrong"')
    args = parser.parse_args()
    tasks = read_tasks(args.data_directory, args.files).query("paired == 1 and source != target")

    results = pd.DataFrame(
        record
        for task in tasks.itertuples()
        for seed in range(args.seeds)
        for record in evaluate_task(args, task, seed)
    )
    is_held_out = results.task.str.startswith(HELD_OUT_FILES)
    for (held_out, lot), group in results.groupby([is_held_out.rename("held out"), "lot"]):
        target = "all samples" if lot == "all" else "a high-label lot"
        print_results(f"{'Held-out' if held_out else 'Development'} tasks, {target}", group)


if __name__ == "__main__":
    main()

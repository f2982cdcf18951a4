"""Compare the errors of one multi-domain model, a search for each domain, and `adapt` on a saved model.

python benchmarks/multi_domain.py DIRECTORY [--files FILE …] [--seeds N]

DIRECTORY has a tasks.csv, as for accuracy.py. Each file's first task names the labeled domain.
All other domains are targets.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from accuracy_tasks import MAX_TARGET_ROWS, has_classes
from local_spark import start_local_spark
from pyspark.sql import functions as F

from s2spark import S2NetClassifier, S2NetRegressor, S2NetSearch, S2NetSearchModel

FILES = ["wheat_idrc2016.csv.gz", "corn_protein.csv.gz"]


def draw_rows(spark, directory, task, seed):
    """Return a DataFrame of all domains in which no labeled sample is also scored, on any instrument."""
    table, random = pd.read_csv(directory / task.file), np.random.default_rng(seed)
    if has_classes(task):
        table["label"] = np.unique(table.label, return_inverse=True)[1]
    table["domain"] = table.domain.where(~table.domain.isin(task.source.split("|")), "source")
    row_indices = table.groupby("domain").cumcount()
    is_drawn = row_indices.isin(random.permutation((table.domain == "source").sum())[: task.labeled])
    labeled = table[is_drawn & (table.domain == "source")]
    remaining_rows = table[~is_drawn] if task.paired else table.drop(labeled.index)
    table = pd.concat(
        [labeled, remaining_rows.sample(frac=1, random_state=seed).groupby("domain").head(MAX_TARGET_ROWS)]
    )
    labels = [*labeled.label.astype(float), *[None] * (len(table) - len(labeled))]
    features = table.drop(columns=["domain", "label"]).to_numpy(float).tolist()
    records = list(zip(features, table.domain, labels, table.label.astype(float), strict=True))
    return spark.createDataFrame(records, "features array<double>, domain string, label double, truth double")


def compute_domain_errors(task, model, rows):
    residual = F.col("prediction") - F.col("truth")
    error = F.avg((residual != 0).cast("double")) if has_classes(task) else F.sqrt(F.avg(residual**2))
    return dict(model.transform(rows.where("label is null")).groupBy("domain").agg(error).collect())


def compare_methods(task, rows):
    family = "gaussian" if task.task == "regression" else "poisson"
    search = S2NetSearch(estimator=S2NetClassifier() if has_classes(task) else S2NetRegressor(family=family))
    by_domain, labeled = search.copy().setDomainCol("domain"), rows.where("label is not null")
    errors_by_method = {
        "multi-domain": compute_domain_errors(task, by_domain.fit(rows), rows),
        "separate": {},
    }
    for name in errors_by_method["multi-domain"]:
        domain_rows = rows.where(F.col("label").isNull() & (F.col("domain") == name))
        errors_by_method["separate"] |= compute_domain_errors(
            task, search.fit(labeled.union(domain_rows)), domain_rows
        )
    with tempfile.TemporaryDirectory() as directory:
        by_domain.fit(labeled).save(f"{directory}/model")
        saved = S2NetSearchModel.load(f"{directory}/model")
    target_rows = rows.where("domain != 'source'").select("features", "domain")
    errors_by_method["adapt"] = compute_domain_errors(task, saved.adapt(target_rows), rows)
    supervised = search.copy().setSelector("cv").setEstimator(search.getEstimator().copy().setGamma1(0))
    return pd.DataFrame(
        errors_by_method | {"supervised": compute_domain_errors(task, supervised.fit(labeled), rows)}
    ).sort_index()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--files", nargs="+", default=FILES)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    spark, tasks = start_local_spark(), pd.read_csv(args.data_directory / "tasks.csv").drop_duplicates("file")
    for task in tasks[tasks.file.isin(args.files)].itertuples():
        runs = [
            compare_methods(task, draw_rows(spark, args.data_directory, task, seed).cache())
            for seed in range(args.seeds)
        ]
        print(f"\n{task.file}, labeled on {task.source}\n{(sum(runs) / len(runs)).round(4)}", flush=True)


if __name__ == "__main__":
    main()

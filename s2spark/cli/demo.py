"""`s2spark demo`: transfer a calibration between simulated instruments, and classify embeddings from few labels."""

from __future__ import annotations

from argparse import Namespace

import numpy as np
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from s2spark import S2NetClassifier, S2NetRegressor, S2NetSearch, S2NetSearchModel
from s2spark.datasets import simulate_embeddings, simulate_fleet


def run_command(spark: SparkSession, args: Namespace) -> None:
    _transfer_calibration(spark, args.seed)
    _classify_embeddings(spark, args.seed)


def _transfer_calibration(spark: SparkSession, seed: int) -> None:
    spectra = simulate_fleet(seed=seed)
    features, names = spectra.filter(like="nm").to_numpy(), sorted(set(spectra["instrument"]))
    print(
        f"Simulated {spectra['label'].count()} labeled spectra from instrument {names[0]}, and "
        f"{spectra['label'].isna().sum()} unlabeled ones from instruments {names[0]} to {names[-1]}, at "
        f"{features.shape[1]} wavelengths.\nTuning a model for each but {names[-1]}, "
        'with no other label, and with shift="measurement"...',
        flush=True,
    )
    metadata_columns = (spectra[name].tolist() for name in ("instrument", "label", "truth"))
    rows = spark.createDataFrame(
        list(zip(features.tolist(), *metadata_columns, strict=True)),
        "features array<double>, instrument string, label double, truth double",
    )
    is_new = F.col("instrument") == names[-1]
    adapted = S2NetSearch(estimator=S2NetRegressor(), domainCol="instrument", shift="measurement").fit(
        rows.where(~is_new).drop("truth")
    )
    print(f"\n{adapted.summary}\n\nAdding {names[-1]} from its own spectra alone...", flush=True)
    adapted = adapted.adapt(rows.where(is_new).select("features", "instrument"))

    print(f"\nRoot mean squared error on instrument {''.join(f'{name:>7}' for name in [*names, 'all'])}")
    for title, model in [
        ("supervised elastic net", adapted.bestModel),
        ("semi-supervised elastic net", adapted),
    ]:
        errors = _compute_rmse(model, rows.where(F.isnan("label")))
        print(f"  {title:<36}{''.join(f'{errors[name]:7.2f}' for name in [*names, None])}")


def _classify_embeddings(spark: SparkSession, seed: int) -> None:
    embeddings = simulate_embeddings(seed=seed)
    print(
        f"\nSimulated {len(embeddings):,} document embeddings on {embeddings['truth'].nunique()} topics, of which "
        f"{embeddings['label'].count()} have a label.\nTuning a classifier...",
        flush=True,
    )
    rows = spark.createDataFrame(embeddings)
    model = S2NetSearch(estimator=S2NetClassifier()).fit(rows.drop("truth"))
    print(f"\n{model.summary}\n\nError rate on the unlabeled documents")
    unlabeled = embeddings[embeddings["label"].isna()]
    features, fitted = np.array(unlabeled["features"].tolist()), model.fittedModel
    for title, predictor in [
        ("supervised elastic net", fitted.baseline),
        ("ensemble", fitted.get_predictor(None)),
    ]:
        print(f"  {title:<36}{np.mean(predictor(features).argmax(1) != unlabeled['truth']):7.1%}")


def _compute_rmse(model: S2NetSearchModel, rows: DataFrame) -> dict[str | None, float]:
    """Return the RMSE of `model` on `rows` by instrument, with the overall RMSE under None."""
    error = F.sqrt(F.avg((F.col("prediction") - F.col("truth")) ** 2))
    return dict(map(tuple, model.transform(rows).rollup("instrument").agg(error).collect()))

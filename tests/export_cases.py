"""Loaded models with random coefficients, and rows that exercise them, for the tests of the exports."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from cli_helpers import ROOT
from fitted_models import fit_model

from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.core.objective.families import Binomial, Gaussian, Poisson
from s2spark.inference import AssemblerStep, InferenceModel, ModelStep, SavitzkyGolayStep, SnvStep
from s2spark.inference.loading import build_model
from s2spark.persistence.reading import LocalStorage, SavedStage, read_stage
from s2spark.table.decoder import FEATURES, OFFSET, PREDICTION, PROBABILITY, RAW_PREDICTION, DecoderStep
from s2spark.table.encoder import EncoderStep
from s2spark.table.parsing import MISSING, Notation

ROW_COUNT = 24
# Strings that SQL, Spark's variable substitution or a spreadsheet would interpret as code unless escaped.
SPECIAL_TEXTS = [
    "it's",
    "back\\slash\\",
    "${env:HOME}",
    'say "x"; --',
    "tick`.`",
    "=1+1",
    "two\nlines",
    "São Paulo",
]


@cache
def fit_template_model():
    rng = np.random.default_rng(0)
    return fit_model(rng.normal(size=(30, 2)), rng.normal(size=30), ridges=(1,))


def build_model_step(feature_count, class_count=0, keys=None, seed=0, **fields):
    """Return a step with random coefficients, for each of the domain `keys` if they are given."""
    rng, output_count = np.random.default_rng(seed), class_count if class_count > 2 else 1
    shape = len(keys or [None]), output_count, feature_count
    coefficients, intercepts = rng.normal(size=shape) / feature_count**0.5, rng.normal(size=shape[:2])
    defaults = {
        "family": Binomial().resolve_classes(class_count) if class_count else Gaussian(),
        "predictor": LinearPredictor(coefficients[0], intercepts[0]),
        "features_col": FEATURES,
        "label_col": "target",
        "prediction_col": PREDICTION,
        "probability_col": PROBABILITY if class_count else None,
        "thresholds": [0.5] * class_count,
    }
    if keys:
        template = fit_template_model()
        source = replace(
            template.source,
            family=defaults["family"],
            feature_count=feature_count,
            columns=np.arange(feature_count),
            center=np.zeros(feature_count),
            scale=np.ones(feature_count),
            models=rng.normal(size=(1, output_count, feature_count + 1)),
        )
        defaults["domain_col"] = "instrument"
        defaults["fitted_model"] = replace(
            template,
            source=source,
            keys=keys,
            coefficients=coefficients,
            intercepts=intercepts,
            table=template.table.iloc[[0] * len(keys)],
            profiles=template.profiles * len(keys),
        )
    return ModelStep(**defaults | fields)


def build_table_model(encoder, preprocessors=(), classes=(), **fields):
    """Return the steps that `train` saves. Each of `preprocessors` is a step class with its arguments."""
    steps, features_col = [replace(encoder, features_col=FEATURES)], FEATURES
    for step_class, *arguments in preprocessors:
        output_col = "s2spark_snv" if step_class is SnvStep else "s2spark_savgol"
        steps.append(step_class(features_col, output_col, *arguments))
        features_col = output_col
    steps.append(
        build_model_step(len(encoder.feature_names), len(classes), features_col=features_col, **fields)
    )
    decoder = DecoderStep(classes, probability_col="probability" if classes else None)
    return InferenceModel((*steps, decoder))


def make_numeric_table(names, row_count=ROW_COUNT):
    return pd.DataFrame(np.random.default_rng(1).normal(1, 2, (row_count, len(names))), columns=names)


def repeat_values(values, row_count=ROW_COUNT):
    return pd.Series([values[index % len(values)] for index in range(row_count)], dtype=object)


def make_special_text_case():
    """Three classes, with special characters in the names of the columns, categories, domains and classes."""
    names, category_col = [*SPECIAL_TEXTS, "x", "i", "select"], "site ${a}'s"
    categories = [*SPECIAL_TEXTS, "007", "3", "ＡＢ", "true"]
    encoder = EncoderStep(
        means={name: index / 3 for index, name in enumerate(names)},
        shares={category_col: dict.fromkeys(categories, 1 / 12), "grade": {"1": 0.25, "2": 0.75}},
        ranges={"x": [-98, 998]},
        notation=Notation(missing=(*MISSING, "-1")),
    )
    model = build_table_model(
        encoder, classes=SPECIAL_TEXTS[:3], keys=[*SPECIAL_TEXTS, None, "7"], thresholds=[0.2, 0.5, 0.3]
    )
    rows = make_numeric_table(names)
    rows.loc[[0, 1, 2, 3], "x"] = [np.nan, -999, 99, -1]
    rows.loc[4, names] = np.nan
    rows["i"] = repeat_values(["1.5", " 2 ", "NA", "", None, "-1e-3", "nan"])
    rows["select"] = np.arange(ROW_COUNT)
    rows[category_col] = repeat_values(
        [*categories, " IT'S\t", "Sa\u0303o paulo", "7", "3.0", "ab", "new", "", None]
    )
    rows["grade"] = repeat_values([1.0, 2.0, np.nan]).astype(float)
    rows["instrument"] = repeat_values([*SPECIAL_TEXTS, None, " ", " 7.0"])
    return model, rows


def make_spectrum_case(steps=("snv", "savgol"), channel_count=12, domain_count=3, derivative=1):
    """Regression on a spectrum with missing channels, whose columns are in reverse order after another column."""
    channels = [f"nm{1100 + 2 * index}" for index in range(channel_count)]
    names = ["temperature", *reversed(channels)]
    encoder = EncoderStep(
        means={name: np.sin(index) for index, name in enumerate(names)},
        shares={"crop": {"corn": 0.4, "wheat": 0.6}},
        ranges=dict.fromkeys(names, (-98, 98)),
        spectrum=channels,
    )
    indices = [names.index(name) for name in channels]
    preprocessors = {"snv": (SnvStep, indices), "savgol": (SavitzkyGolayStep, indices, 5, 2, derivative)}
    keys = [str(10**7 + index) for index in range(domain_count)]
    model = build_table_model(encoder, [preprocessors[step] for step in steps], keys=keys)
    rows = make_numeric_table(names)
    for row_index, missing in enumerate(
        [[0], [3, 4, 5, 8], [-2, -1], range(1, channel_count), range(channel_count)]
    ):
        rows.loc[row_index, [channels[index] for index in missing]] = np.nan
    rows.loc[5, channels] = 0.1
    rows.loc[6, "temperature"] = np.nan
    return model, rows.assign(
        crop=repeat_values(["corn", "wheat", "rye"]), instrument=repeat_values(keys[::-1]).astype(float)
    )


def make_poisson_case():
    """Counts with an exposure, in a table that writes its numbers with a decimal comma."""
    encoder = EncoderStep(means={"a": 0.5, "b": 1.0}, notation=Notation(decimal=","), exposure_col="years")
    rows = make_numeric_table(["a"]).assign(
        b=repeat_values(["1,5", "-0,25", None]), years=repeat_values([0.5, 2.0, 3.0, np.nan]).astype(float)
    )
    return build_table_model(encoder, family=Poisson(), offset_col=OFFSET), rows


def make_binary_case(classes=(False, True)):
    """Two classes with a threshold, and a fallback for unknown domains."""
    model = build_table_model(
        EncoderStep(means={"a": 0.0, "b": 1.0}),
        classes=classes,
        keys=["north", "south"],
        keeps_unknown_domains=True,
        thresholds=[0.3, 0.7],
    )
    rows = make_numeric_table(["a", "b"]).assign(instrument=repeat_values(["north", "south", "North", None]))
    rows.loc[[0, 1], "a"] = [1e6, -1e6]
    return model, rows


def make_assembler_case():
    """A classifier on a preprocessed spectrum that is assembled with another column."""
    channels = [f"c{index}" for index in range(6)]
    step = build_model_step(
        7, class_count=2, features_col="features", prediction_col="prediction", probability_col="probability"
    )
    steps = (
        AssemblerStep(channels, "raw", "keep"),
        SnvStep("raw", "normalized", None),
        SavitzkyGolayStep("normalized", "smoothed", None, 3, 1, 0),
        AssemblerStep(["`mass.kg`", "smoothed"], "features", "keep"),
        step,
    )
    rows = make_numeric_table(["mass.kg", *channels])
    rows.loc[0, "c2"] = np.nan
    return InferenceModel(steps), rows


def make_array_case():
    """Regression with an offset, on an array column."""
    step = build_model_step(
        5, features_col="smoothed", prediction_col="prediction", family=Poisson(), offset_col="`offset`"
    )
    rows = make_numeric_table(["offset"]).assign(
        values=[None, *make_numeric_table(range(5)).to_numpy().tolist()[1:]]
    )
    return InferenceModel((SavitzkyGolayStep("values", "smoothed", None, 3, 1, 1), step)), rows


def read_saved_stage(name):
    return read_stage(LocalStorage(), str(ROOT / "tests" / "saved" / "format-3" / name))


def make_multi_label_stages():
    """Return the stages that `train` saves for a regression label with domains and a label of three classes."""
    encoder, _, decoder = read_saved_stage("table-pipeline").state["stages"]
    labels = ["oil", "grade"]
    columns = {
        "featuresCol": FEATURES,
        "predictionCol": PREDICTION,
        "probabilityCol": PROBABILITY,
        "rawPredictionCol": RAW_PREDICTION,
    }
    models = [read_saved_stage("fleet-model"), read_saved_stage("multinomial-search-model")]
    return [
        replace(encoder, state={"means": {"a": 0.1, "b": 0.5}, "shares": {}}),
        SavedStage(
            "MultiOutputSearchModel",
            "search",
            columns | dict.fromkeys(["lowerCol", "upperCol", "noveltyCol"]),
            state={"labels": labels, "models": models},
        ),
        SavedStage(
            "MultiOutputDecoder",
            "decoder",
            default_params=decoder.default_params,
            state={"labels": labels, "classes": [[], ["low", "medium", "high"]]},
        ),
    ]


def make_multi_label_case():
    pipeline = SavedStage("PipelineModel", "pipeline", state={"stages": make_multi_label_stages()})
    rows = make_numeric_table(["a", "b"]).assign(colour=repeat_values(["red", "blue"]))
    rows.loc[2, "b"] = np.nan
    return build_model(pipeline, {"probabilityCol": "probability"}), rows


CASES = {
    "multi-label": make_multi_label_case,
    "special-text": make_special_text_case,
    "snv-savgol": make_spectrum_case,
    "savgol-snv": lambda: make_spectrum_case(("savgol", "snv")),
    "smoothing-snv": lambda: make_spectrum_case(("savgol", "snv"), derivative=0),
    "savgol": lambda: make_spectrum_case(("savgol",)),
    "poisson": make_poisson_case,
    "binary": make_binary_case,
    "assembler": make_assembler_case,
    "array": make_array_case,
}


def assert_same_outputs(actual, expected):
    """Assert that every column of `actual` equals that of `expected`: floats to 1e-9, and null where it is null."""
    for name in actual:
        is_null = expected[name].isna().to_numpy()
        assert actual[name].isna().tolist() == is_null.tolist(), name
        assert not is_null.all()
        actual_values, expected_values = (frame[name][~is_null].tolist() for frame in (actual, expected))
        if np.asarray(expected_values).dtype.kind == "f":
            np.testing.assert_allclose(actual_values, expected_values, rtol=1e-9, atol=1e-12, err_msg=name)
        else:
            assert actual_values == expected_values, name

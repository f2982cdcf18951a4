"""The decisions and the errors of `train` before it fits a model, without Spark."""

import re

import numpy as np
import pytest
from cli_helpers import make_table, write_csv

from s2spark import InputError
from s2spark.cli.arguments import parse_arguments
from s2spark.cli.encoder_statistics import compute_missing_count_threshold, fit_encoder
from s2spark.cli.features import select_feature_columns
from s2spark.cli.labels import infer_classes, order_binary_classes, resolve_tasks
from s2spark.cli.training_profiles import ColumnRoles, profile_training_tables
from s2spark.table import csv_parser
from s2spark.table.files import open_local_table
from s2spark.table.source import ReadOptions


@pytest.fixture
def infer_encoder(tmp_path):
    """A function that returns the encoder and the profile that `train` derives from a table."""

    def infer_from_table(table, *options):
        path = write_csv(table, tmp_path / "labeled.csv")
        args = parse_arguments(
            ["train", "--input", str(path), "--label", "cost", "--model", "m", *map(str, options)]
        )
        tables = {
            role: open_local_table(location, ["cost"], ReadOptions.from_arguments(args))
            for role in ("input", "unlabeled")
            if (location := getattr(args, role))
        }
        roles = ColumnRoles.from_arguments(tables["input"], args)
        columns = select_feature_columns(tables["input"], roles.names, args)
        source, *other_profiles = profile_training_tables(tables, columns, roles).values()
        infer_classes([source], "cost", resolve_tasks(args)[0], allow_sentinels=False)
        return fit_encoder(columns, source, other_profiles), source

    return infer_from_table


def make_table_with_value(column, value):
    table = make_table().astype(str)
    table.loc[7, column] = value
    return table


@pytest.mark.parametrize(
    ("table", "options", "expected_texts"),
    [
        (make_table_with_value("cost", "12,5"), [], ["'cost'", "'12,5'", "--decimal"]),
        (make_table_with_value("cost", "abc"), [], ["'cost'", "'abc'", "--missing"]),
        (
            make_table_with_value("width", "broken"),
            [],
            ["'width'", "labeled.csv", "'broken'", "--categorical"],
        ),
        (
            make_table_with_value("width", "9999"),
            [],
            ["'width' has 9999", "--numeric 'width'", "--missing=9999"],
        ),
        (make_table_with_value("mass", "-99"), [], ["'mass' has -99", "--missing=-99"]),
        (make_table().assign(cost=[0, 1, -999, 1] * 10), [], ["'cost' has -999", "--missing 'cost=-999'"]),
        (make_table().assign(cost=["-999", *["yes", "no", "no"] * 13]), [], ["has '-999'", "'cost=-999'"]),
        (make_table_with_value("width", "inf"), [], ["'width'", "1 infinite value"]),
        (make_table().assign(width=["0,5", "1,5"] * 20), [], ["'width'", "--decimal"]),
        (make_table_with_value("id", "Total"), [], ["row of totals"]),
        (make_table().assign(cost=""), [], ["'cost' is empty in every row"]),
        (make_table().assign(cost="yes"), [], ["only the class 'yes'"]),
        (
            make_table().assign(cost=make_table()["id"] + " euros"),
            [],
            ["too many different values", "'0000 euros'"],
        ),
        (make_table().assign(cost=["yes", "no", "no.", "no"] * 10), [], ["'no', 'no.'", "Use one spelling"]),
        (make_table_with_value("cost", "-1"), ["--task", "count"], ["'cost'", "a count cannot be negative"]),
        (
            make_table_with_value("width", "0"),
            ["--exposure", "width"],
            ["'width'", "exposure must be above 0"],
        ),
        (
            make_table_with_value("width", "-2"),
            ["--weight", "width"],
            ["'width'", "has -2", "cannot be negative"],
        ),
        (make_table_with_value("width", ""), ["--weight", "width"], ["'width'", "empty on 1 labeled row"]),
        (make_table().assign(cost=[0, 1, -1, 1] * 10), [], ["--task", "--missing 'cost=-1'"]),
        (make_table().head(0), [], ["has no rows"]),
        (make_table(), ["--features", "width,hieght"], ["no column 'hieght'"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) and value else "",
)
def test_invalid_table_error_names_the_cause(infer_encoder, table, options, expected_texts):
    with pytest.raises(InputError) as raised:
        infer_encoder(table, *options)
    assert all(text in str(raised.value) for text in expected_texts), raised.value


def test_feature_missing_from_the_unlabeled_file_is_an_error(infer_encoder, tmp_path):
    target = write_csv(make_table().drop(columns="mass"), tmp_path / "target.csv")
    with pytest.raises(InputError, match="has no column 'mass'"):
        infer_encoder(make_table(), "--unlabeled", target)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (
            {"cost": ["<0.07"] * 30 + [f"0.{value}" for value in range(10, 20)]},
            "'cost'.* censored value '<0.07'.* half",
        ),
        ({"mass": [f"{value}.5 kg" for value in range(39)] + ["500 g"]}, "'mass'.* '500 g'.* one unit"),
    ],
    ids=["censored", "mixed units"],
)
def test_ambiguous_column_error_names_the_column(infer_encoder, columns, expected):
    with pytest.raises(InputError) as raised:
        infer_encoder(make_table().assign(**columns))
    assert re.search(expected, str(raised.value)) and "--missing" not in str(raised.value)


@pytest.mark.parametrize("batch_rows", [7, 1000])
def test_statistics_equal_those_of_pandas_for_any_batch_size(infer_encoder, monkeypatch, batch_rows):
    monkeypatch.setattr(csv_parser, "_MAX_BATCH_ROWS", batch_rows)
    table = make_table(300).assign(depth=np.random.default_rng(1).normal(size=300))
    table.loc[:9, "width"], table.loc[5:9, "site"], table.loc[9, "mass"], table.loc[250:, "cost"] = (
        None,
    ) * 4
    encoder, profile = infer_encoder(table)
    assert encoder.means == pytest.approx(table[["depth", "mass", "width"]].mean().to_dict())
    assert encoder.shares == {"site": pytest.approx(table["site"].value_counts(normalize=True).to_dict())}
    assert (profile.labeled_count, profile.row_count) == (250, 300)
    assert (profile["mass"].min_value, profile["mass"].max_value) == (
        table["mass"].min(),
        table["mass"].max(),
    )
    # One row in 250 has three missing values, which is above the 99th percentile.
    assert compute_missing_count_threshold(encoder, profile) == 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", [None, None]),
        ("--task regression --task B=classification", ["regression", "classification"]),
        ("--exposure days", ["count", "count"]),
        ("--exposure days --task b=count", [None, "count"]),
        ("--balance", [None, None]),
        ("--task c=count", "--task names 'c'"),
        ("--exposure days --task regression", "--exposure applies only"),
        ("--balance --task regression", "--balance applies only"),
    ],
)
def test_each_label_has_its_own_task(options, expected):
    args = parse_arguments(f"train --input i --model m --label a --label b {options}".split())
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            resolve_tasks(args)
    else:
        assert resolve_tasks(args) == expected


@pytest.mark.parametrize(
    ("positive_names", "expected"),
    [
        ([], {}),
        (["no claim", "1"], {}),
        ([" Claim"], {"outcome": ["no claim", "claim"]}),
        (["0", "FALSE"], {"code": [1, 0], "is_valid": [True, False]}),
        (["a"], "must be one of 'claim', 'no claim', 0, 1.*; got 'a'"),
        (["0", "1"], "names both classes of 'code'"),
    ],
)
def test_the_positive_class_becomes_the_second_of_two(positive_names, expected):
    classes = {"outcome": ["claim", "no claim"], "code": [0, 1], "is_valid": [False, True]}
    classes |= {"grade": ["a", "b", "c"], "oil": []}
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            order_binary_classes(classes, positive_names)
    else:
        assert order_binary_classes(classes, positive_names) == classes | expected


def test_a_positive_class_needs_a_label_with_two_classes():
    with pytest.raises(InputError, match="only to a label with two classes"):
        order_binary_classes({"grade": ["a", "b", "c"], "oil": []}, ["a"])


def test_a_row_with_any_label_is_labeled_and_labels_are_not_features(infer_encoder):
    table = make_table().assign(oil=lambda table: table["width"] + 0.5)
    table.loc[:9, "cost"], table.loc[5:19, "oil"] = None, -1
    encoder, profile = infer_encoder(table, "--label", "OIL", "--missing", "oil=-1.0", "--features", "*")
    assert list(encoder.means) == ["mass", "width"] and not profile.count_non_numeric("oil")
    assert (profile.labeled_count, profile.count_labels("cost"), profile.count_labels("oil")) == (35, 30, 25)
    with pytest.raises(InputError, match="'oil' is empty in every row"):
        infer_encoder(table.assign(oil=None), "--label", "oil")
    with pytest.raises(InputError, match="'cost' more than once"):
        infer_encoder(table, "--label", "Cost")

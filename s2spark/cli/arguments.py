"""The command-line argument parser."""

from __future__ import annotations

import codecs
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from s2spark import __version__
from s2spark.core.adaptation import SHIFTS

_TASKS = ("regression", "classification", "count")
_TABLE_HELP = (
    "A TABLE is a file, a directory, a glob pattern, a URI, or table:NAME for a table in Spark's catalog."
)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nSee {self.prog} --help.\n")


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    parser = _Parser(prog="s2spark", description="Train and select models from labeled and unlabeled rows.")
    parser.add_argument("--version", action="version", version=f"s2spark {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, description, groups in [
        ("demo", "calibrate one simulated spectrometer and predict on several others", [_add_demo_arguments]),
        (
            "train",
            "tune a semi-supervised elastic net and save it",
            [_add_train_arguments, _add_reader_arguments],
        ),
        (
            "score",
            "add a saved model's predictions to a table",
            [_add_saved_model_arguments, _add_score_arguments, _add_reader_arguments, _add_writer_arguments],
        ),
        (
            "adapt",
            "adapt a saved model to new instruments or sites",
            [_add_saved_model_arguments, _add_adapt_arguments, _add_reader_arguments],
        ),
        (
            "suggest",
            "select the most informative rows to label",
            [
                _add_saved_model_arguments,
                _add_suggest_arguments,
                _add_reader_arguments,
                _add_writer_arguments,
            ],
        ),
        (
            "check",
            "test rows for drift (exit status 3)",
            [_add_saved_model_arguments, _add_check_arguments, _add_reader_arguments, _add_writer_arguments],
        ),
        ("export", "write a saved model as SQL or as coefficients, without Spark", [_add_export_arguments]),
        (
            "select",
            "choose among models' predictions by TRI or ADJ",
            [_add_select_arguments, _add_reader_arguments, _add_writer_arguments],
        ),
    ]:
        epilog = _TABLE_HELP if _add_reader_arguments in groups else None
        command = commands.add_parser(
            name, help=description, description=description, epilog=epilog, allow_abbrev=False
        )
        for add_arguments in groups if name == "export" else [*groups, _add_spark_arguments]:
            add_arguments(command)
    return parser.parse_args(argv)


def _add_demo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="seed of the simulation (default: 0)")


def _add_train_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, metavar="TABLE", help="labeled rows; an empty label means unlabeled")
    add("--unlabeled", metavar="TABLE", help="rows like those the model will score; labels are ignored")
    add(
        "--label",
        dest="labels",
        action="append",
        required=True,
        metavar="COLUMN",
        help="the column to predict; repeat it for several",
    )
    add("--model", required=True, metavar="DIR", help="where to save the PipelineModel")
    add(
        "--task",
        dest="tasks",
        type=_parse_task,
        action="append",
        default=[],
        metavar="[LABEL=]TASK",
        help=f"{', '.join(_TASKS)} (default: from the label)",
    )
    add(
        "--positive-class",
        dest="positive_classes",
        action="append",
        default=[],
        metavar="CLASS",
        help="of two classes, the one that probabilities and thresholds refer to (default: the last in sort order)",
    )
    add("--exposure", metavar="COLUMN", help="the exposure of a Poisson regression, such as the time at risk")
    _add_fitting_arguments(parser)
    add(
        "--features",
        **_build_columns_option("the columns to use, such as age,nm* (default: all that are usable)"),
    )
    add("--exclude", **_build_columns_option("columns not to use"))
    add("--categorical", **_build_columns_option("columns to one-hot encode, whatever their type"))
    add("--numeric", **_build_columns_option("columns to treat as numeric, even if they look like IDs"))
    add("--group", metavar="COLUMN", help="rows with the same value, such as replicates, share a fold")
    add(
        "--preprocess",
        metavar="STEPS",
        help="snv, savgol or savgol:WINDOW:ORDER:DERIVATIVE, as in snv,savgol",
    )
    add(
        "--spectrum",
        **_build_columns_option("the columns to preprocess (default: the longest series like nm1100,nm1102)"),
    )
    add(
        "--selector",
        choices=["auto", "validation", "cv", "tri", "adj"],
        default="auto",
        help="the selection rule",
    )
    add(
        "--param",
        **_build_settings_option("fix a Param of the model or the search, such as gamma1=0 or numFolds=10"),
    )
    add("--seed", type=int, help="seed of the folds")
    add("--report", metavar="FILE.html", help="also write an HTML report (needs the plot extra)")
    add(
        "--report-columns",
        **_build_columns_option("columns, such as an id, to show for the report's flagged rows"),
    )
    add("--overwrite", action="store_true", help="replace an earlier model and report")


def _add_saved_model_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="DIR", help="a model that s2spark train or adapt saved")
    add("--numeric", **_build_columns_option("columns in which a value such as -999 is real"))


def _add_adapt_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, metavar="TABLE", help="the new rows; any labels train their models")
    add("--output", required=True, metavar="DIR", help="where to save the adapted model")
    _add_fitting_arguments(parser)
    add("--group", metavar="COLUMN", help="rows with the same value are one sample (default: the model's)")
    add(
        "--reset",
        action="store_true",
        help="refit each given domain from the given rows alone, instead of updating it",
    )
    add("--overwrite", action="store_true", help="replace an earlier output")


def _add_fitting_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--validation", metavar="TABLE", help="a few new rows with labels, such as suggest's once filled in")
    add("--domain", metavar="COLUMN", help="fit one model per value, such as an instrument")
    add("--pair", metavar="COLUMN", help="rows of different domains with the same value are one sample")
    add("--shift", choices=SHIFTS, help="the type of shift in the target rows: measurement or population")
    add("--weight", metavar="COLUMN", help="the weight of each row")
    add("--balance", action="store_true", help="give every class the same total weight")


def _add_score_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, metavar="TABLE", help="the rows to score")
    add("--output", required=True, metavar="TABLE", help="the input's columns and the prediction")
    add("--prediction-col", default="prediction", metavar="COLUMN", help="default: prediction")
    add("--probability-col", metavar="COLUMN", help="also write the probabilities of the classes")
    add(
        "--interval",
        type=_parse_fraction,
        metavar="COVERAGE",
        help="such as 0.9: adds prediction_lower and _upper",
    )
    add(
        "--threshold",
        type=_parse_fraction,
        metavar="PROBABILITY",
        help="predict the positive class above this probability (default: the model's, usually 0.5)",
    )
    add(
        "--contributions",
        type=_parse_positive_integer,
        metavar="N",
        help="also write the N columns that contribute most to each prediction",
    )
    add("--novelty-col", metavar="COLUMN", help="also write each row's novelty; above 1 means an outlier")
    add("--handle-invalid", choices=["error", "keep"], help="keep: an unseen domain gets the source's model")


def _add_suggest_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, metavar="TABLE", help="the rows to choose from; labeled ones are excluded")
    add(
        "--output",
        required=True,
        metavar="TABLE",
        help="the chosen rows, best first, with a label to fill in",
    )
    add("--count", "-n", type=int, default=10, metavar="N", help="the row count (default: 10)")
    add(
        "--label",
        metavar="COLUMN",
        help="the label to select rows for (default: the one with the fewest values)",
    )
    add("--per-domain", action="store_true", help="select N rows per domain, instead of in total")
    add("--group", metavar="COLUMN", help="rows with the same value are one sample, chosen once")


def _add_check_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, metavar="TABLE", help="the new rows; any labels measure the error")
    add("--output", metavar="TABLE", help="also write the drift metrics of every domain")
    add("--group", metavar="COLUMN", help="rows with the same value are replicates of one sample")
    add("--handle-invalid", choices=["error", "keep"], help="keep: compare an unseen domain with the source")


def _add_export_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="DIR", help="a saved model on this machine")
    add("--format", choices=["sql", "csv"], help="default: from the suffix of --output")
    add("--output", metavar="FILE", help="default: the standard output")
    add("--overwrite", action="store_true", help="replace an earlier export")
    add("--verbose", action="store_true", help="show the full trace of an error")
    add = parser.add_argument_group("sql").add_argument
    add("--table", metavar="NAME", help="the table that the query reads, such as plant.readings")
    add("--dialect", choices=["spark", "duckdb"], help="default: spark")
    add(
        "--handle-invalid",
        choices=["error", "keep"],
        help="an unseen domain gets null, or the source's model",
    )
    add = parser.add_argument_group("csv").add_argument
    add("--separator", type=_parse_character, metavar="CHAR", help="default: , or with a decimal comma ;")
    add("--decimal", choices=[".", ","], metavar="CHAR", help=". or , (default: .)")


def _add_select_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, metavar="TABLE", help="labeled and unlabeled rows, with the predictions")
    add(
        "--label",
        dest="labels",
        nargs=1,
        required=True,
        metavar="COLUMN",
        help="the true value, empty on unlabeled rows",
    )
    add(
        "--predictions",
        required=True,
        **_build_columns_option(
            "one column per model, or the NAME of its columns NAME_class, from simple to complex"
        ),
    )
    add("--method", choices=["tri", "adj"], default="adj", help="default: adj")
    add("--metric", choices=["rmse", "mae", "disagreement"], help="default: rmse, or disagreement for text")
    add("--output", metavar="TABLE", help="also write the scores")


def _add_reader_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("reading").add_argument
    add("--input-format", metavar="NAME", help="any Spark format (default: from the suffix)")
    add("--read-option", **_build_settings_option("an option of Spark's reader"))
    add(
        "--separator",
        type=_parse_character,
        metavar="CHAR",
        help="the CSV delimiter (default: from the header)",
    )
    add("--decimal", choices=[".", ","], metavar="CHAR", help=". or , (default: from the first rows)")
    add(
        "--thousands",
        type=_parse_character,
        metavar="CHAR",
        help="the separator in 1,234.5 (default: inferred)",
    )
    add("--missing", action="append", default=[], metavar="TEXT", help="another string for a missing value")
    add(
        "--encoding",
        type=_parse_encoding,
        default="UTF-8",
        metavar="NAME",
        help="of CSV files (default: UTF-8)",
    )


def _add_writer_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("writing").add_argument
    add("--output-format", metavar="NAME", help="any Spark format (default: from the suffix, else parquet)")
    add("--write-option", **_build_settings_option("an option of Spark's writer"))
    add("--overwrite", action="store_true", help="replace an earlier output")


def _add_spark_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("Spark").add_argument
    add("--master", metavar="URL", help="a cluster, or sc://HOST for Spark Connect (default: this machine)")
    add("--conf", **_build_settings_option("a Spark setting, such as spark.driver.memory=8g"))
    add("--verbose", action="store_true", help="show Spark's log, and the full trace of an error")


def _build_columns_option(description: str) -> dict[str, Any]:
    return {"nargs": "+", "action": "extend", "default": [], "metavar": "COLUMNS", "help": description}


def _build_settings_option(description: str) -> dict[str, Any]:
    return {
        "type": _parse_setting,
        "action": "append",
        "default": [],
        "metavar": "NAME=VALUE",
        "help": description,
    }


def _parse_setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name.strip(), value


def _parse_task(text: str) -> tuple[str, str]:
    """Return the label, which is empty for all labels, and the task."""
    label, _, task = text.rpartition("=")
    if task not in _TASKS:
        raise ArgumentTypeError(f"invalid choice: {task!r} (choose from {', '.join(_TASKS)})")
    return label, task


def _parse_fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise ArgumentTypeError(f"expected a number between 0 and 1, such as 0.9, not {text!r}")


def _parse_positive_integer(text: str) -> int:
    with suppress(ValueError):
        if int(text) > 0:
            return int(text)
    raise ArgumentTypeError(f"expected a positive integer, not {text!r}")


def _parse_encoding(text: str) -> str:
    try:
        return codecs.lookup(text).name.removesuffix("-sig")
    except LookupError:
        raise ArgumentTypeError(f"expected a name such as windows-1252 or UTF-16, not {text!r}") from None


def _parse_character(text: str) -> str:
    character = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(character) != 1:
        raise ArgumentTypeError(f"expected one character, tab or space, not {text!r}")
    return character

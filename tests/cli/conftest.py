import pytest
from cli_helpers import FIXED_PARAMS, expect_success, make_table, write_csv


@pytest.fixture(scope="session")
def trained_directory(spark, tmp_path_factory):
    """A directory with a regression `model`, its training files, and the standard output of `train`."""
    directory = tmp_path_factory.mktemp("trained")
    labeled = make_table().assign(note=lambda table: "part " + table["id"], origin="ours")
    labeled["cost"] = labeled["cost"].astype(object)
    labeled.loc[[0, 1], "cost"] = ["", "NA"]
    write_csv(labeled, directory / "labeled.csv")
    # The target table has the same columns with a different order, letter case and number format.
    target = make_table(20, seed=1).assign(width=lambda table: table["width"] + 1, origin="theirs")
    target.loc[[0, 1, 2], "width"] = None
    write_csv(target.iloc[:, ::-1].rename(columns=str.upper), directory / "target.csv", sep=";", decimal=",")
    files = ["--input", directory / "labeled.csv", "--unlabeled", directory / "target.csv"]
    stdout = expect_success("train", *files, "--label", "Cost", "--model", directory / "model", *FIXED_PARAMS)
    (directory / "stdout.txt").write_text(stdout, encoding="utf-8")
    return directory

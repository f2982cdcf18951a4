"""`suggest` writes UTF-8, so a --validation file may have another encoding than the other inputs."""

import pytest

from s2spark.cli.arguments import parse_arguments
from s2spark.table.files import open_local_table
from s2spark.table.source import ReadOptions


@pytest.mark.parametrize(
    ("option", "input_encoding", "validation_encoding"),
    [
        ("windows-1252", "cp1252", "utf-8"),
        ("windows-1252", "utf-8-sig", "cp1252"),
        ("UTF-16", "utf-16", "utf-8"),
    ],
)
def test_accented_domains_agree_across_encodings(tmp_path, option, input_encoding, validation_encoding):
    encodings = {str(tmp_path / "input.csv"): input_encoding, str(tmp_path / "lab.csv"): validation_encoding}
    input_path, validation_path = encodings
    paths = ["--input", input_path, "--validation", validation_path, "--model", "old", "--output", "new"]
    args = parse_arguments(["adapt", *paths, "--encoding", option])
    for path, encoding in encodings.items():
        (tmp_path / path).write_text("site,mass\nSão Paulo,1.5\nZürich,2.5\n", encoding=encoding)
        table = open_local_table(path, ["site", "mass"], ReadOptions.from_arguments(args))
        assert table.source.read_head(9, ["site"])["site"].to_pylist() == ["São Paulo", "Zürich"]

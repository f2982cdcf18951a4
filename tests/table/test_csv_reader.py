"""Each CSV dialect parses to the same rows, or raises an error that names the cause."""

import bz2
import csv
import gzip
import io
import math
import random

import pytest

from s2spark import InputError
from s2spark.table import csv_parser, file_splits
from s2spark.table.files import open_local_table
from s2spark.table.source import ReadOptions

CLEAN = 'id,site,mass\n007,"east, upper",1250.5\n008,São Paulo,-0.25\n009,,\n'
SEMICOLONS = "id;site;mass\n007;east, upper;1250,5\n008;São Paulo;-0,25\n009;;\n"
EXPECTED_ROWS = [("007", "east, upper", 1250.5), ("008", "São Paulo", -0.25), ("009", None, None)]


def read_rows(path, **options):
    table = open_local_table(str(path), ["mass"], ReadOptions(**options))
    table.find_columns(["mass"])
    assert len(table.columns) == 3
    rows = table.source.read_head(10**6, table.find_columns(["id", "site", "mass"]))
    masses = table.notation.parse_numbers(rows[2], "mass", strict=True).tolist()
    masses = [None if math.isnan(mass) else mass for mass in masses]
    return list(zip(rows[0].to_pylist(), rows[1].to_pylist(), masses, strict=True))


def write_file(directory, content, name="data.csv"):
    path = directory / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


DIALECTS = {
    "semicolons and decimal commas": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "a BOM, quotes and CRLF": "\ufeff" + CLEAN.replace("id,", '"id",').replace("\n", "\r\n"),
    "CR line ends": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.rstrip(),
    "a repeated header": CLEAN.replace("008", '"ID",site,mass\n008'),
    "blank rows": "\n" + CLEAN.replace("\n008", "\n\n  \n,,\n008") + ",,\n\n",
    "a title": "Mass by site, 2024\n,,\n# exported\n" + CLEAN,
    "Excel's separator line": "sep=;\n" + SEMICOLONS,
    "another letter case": CLEAN.replace("id,site,mass", "ID ,Site ,MASS "),
    "spaces after separators": 'id, site, mass\n007, "east, upper", 1250.5\n008, São Paulo, -0.25\n009, , \n',
    "a separator ending each line": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialects_parse_to_the_same_rows(tmp_path, dialect):
    assert read_rows(write_file(tmp_path, DIALECTS[dialect])) == EXPECTED_ROWS


def test_reads_gzip_in_a_directory_with_glob_characters(tmp_path):
    assert (
        read_rows(write_file(tmp_path, gzip.compress(CLEAN.encode()), "my [é] files/data.CSV.gz"))
        == EXPECTED_ROWS
    )


def test_reads_a_directory_with_one_header_per_file(tmp_path):
    write_file(tmp_path, CLEAN, "in/a.csv")
    write_file(tmp_path, CLEAN, "in/b.csv")
    assert read_rows(tmp_path / "in") == EXPECTED_ROWS * 2

    write_file(tmp_path, "site,id,mass\nnorth,010,1\n", "in/c.csv")
    with pytest.raises(InputError, match="columns in different orders"):
        read_rows(tmp_path / "in")


def test_parses_a_quoted_line_break_far_below_the_header(tmp_path):
    content = "\ufeff" + CLEAN + "010,north,1\n" * 200 + '011,"two\n""lines""",2\n'
    assert read_rows(write_file(tmp_path, content))[-1] == ("011", 'two\n"lines"', 2.0)


def test_preserves_inch_marks_and_replacement_characters_beside_a_line_break(tmp_path):
    content = CLEAN + '010,5" pipe,1\n011,"two\n",2\n012,caf\ufffd,3\n'
    expected = [("010", '5" pipe', 1), ("011", "two\n", 2), ("012", "caf\ufffd", 3)]
    assert read_rows(write_file(tmp_path, content)) == EXPECTED_ROWS + expected


def test_unclosed_quote_drops_no_row(tmp_path):
    content = 'mass,id,site\n1,1,"open\n2,2,5" pipe\n3,3,north\n'
    assert [row[0] for row in read_rows(write_file(tmp_path, content))] == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("gb18030"), {"encoding": "gb18030"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (SEMICOLONS.replace("1250", "1.250"), {"thousands": "."}),
        (CLEAN.replace("009,,", "009,,-999"), {"missing": ["-999"]}),
        (SEMICOLONS.replace(";", "§"), {"separator": "§"}),
    ],
    ids=["windows-1252", "GB18030", "UTF-16", "thousands", "sentinel value", "non-ASCII separator"],
)
def test_parses_dialects_that_require_an_option(tmp_path, content, options):
    assert read_rows(write_file(tmp_path, content), **options) == EXPECTED_ROWS


INVALID_FILES = {
    "is empty": "",
    "not UTF-8 text.*--encoding": (CLEAN.replace("ã", "a") + "010,north,1\n" * 200 + "011,é,1\n").encode(
        "cp1252"
    ),
    "The row '010,north,12,5'.* 3 cells": CLEAN + "010,north,12,5\n",
    "The row '010,north'.* 3 cells": CLEAN + "010,north\n",
    "The row '010,north,1,2'.* 3 cells": CLEAN.replace("\n", ",\n") + "1,a,1,\n" * 200 + "010,north,1,2\n",
    "several columns named 'mass'": "id,mass,Mass\n1,2,3\n",
    "'1.250' could have a decimal or a thousands mark.*--decimal": "id;site;mass\n1;a;1.250\n",
    "no column 'mass'. It has '007'": CLEAN.partition("\n")[2],
    "one sample in each column": "nm,a,b,c\n1100,1,2,3\n1102,2,3,4\nmass,5,6,7\n",
    "one sample in each column.*Transpose": "nm,a,b,c\nmass,6,5,7\n1100,1,2,3\n1102,2,3,4\n",
    "one sample in each column.*'mass'": "nm,a,b,c\n" + "1100,1,2,3\n" * 200 + "mass,5,6,7\n",
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_file_error_names_the_cause(tmp_path, message):
    with pytest.raises(InputError, match=message):
        read_rows(write_file(tmp_path, INVALID_FILES[message]))


def test_reads_bzip2_files_that_match_a_glob_pattern(tmp_path):
    for name in "a.csv.bz2", "b.csv.bz2", "_hidden.csv.bz2":
        write_file(tmp_path, bz2.compress(CLEAN.encode()), name)
    assert read_rows(tmp_path / "*.bz2") == EXPECTED_ROWS * 2


def test_empty_rows_under_the_header_can_be_kept(tmp_path):
    path = write_file(tmp_path, "Title,,\n,,\n" + CLEAN.replace("008", ",,\n\n  \n,\n008"))
    assert read_rows(path, keeps_empty_rows=True) == [
        EXPECTED_ROWS[0],
        *[(None,) * 3] * 2,
        *EXPECTED_ROWS[1:],
    ]


def test_a_data_row_may_equal_a_numeric_header(tmp_path):
    table = open_local_table(str(write_file(tmp_path, "0,1,2\n0,1,2\n2,1,0\n")), ["1", "2"], ReadOptions())
    assert table.source.read_head(9, ["0"])["0"].to_pylist() == ["0", "2"]


@pytest.mark.parametrize("seed", range(10))
def test_random_fields_round_trip_for_any_chunk_size(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(file_splits, "CHUNK_BYTES", rng.randint(3, 60))
    monkeypatch.setattr(csv_parser, "_BATCH_BYTE_BOUNDS", (1, rng.randint(1, 99)))
    rows = [
        [str(index), *("".join(rng.choices('aé,;" \n', k=rng.randint(1, 6))) for _ in "bc")]
        for index in range(30)
    ]
    text, encoding = io.StringIO(), rng.choice(["utf-8", "utf-16"])
    csv.writer(text, quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])).writerows([list("abc"), *rows])
    path = write_file(tmp_path, text.getvalue().encode(encoding))
    table = open_local_table(str(path), list("abc"), ReadOptions(encoding=encoding))
    assert [list(row.values()) for row in table.source.read_head(99, "abc").to_pylist()] == rows

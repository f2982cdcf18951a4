"""An output replaces only what the same command wrote, and no failure loses both the old and the new."""

import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pandas as pd
import pytest
from cli_helpers import expect_error, expect_success, make_table, write_csv
from pyspark.sql import functions as F

from s2spark import InputError, S2NetRegressor
from s2spark.cli import destination
from s2spark.cli.destination import PathDestination, TableDestination
from s2spark.persistence.filesystem import LocalFileSystem


def write_directory(spark, path, row_count, overwrite=True):
    output = PathDestination(spark, str(path), overwrite, may_be_file=True)
    output.check_writable([])
    with output.stage_output() as staging_path:
        spark.range(row_count).write.parquet(staging_path)


def write_text(path, text):
    output = PathDestination(None, str(path), True, may_be_file=True)
    with output.stage_output() as staging_path:
        output.file_system.write(staging_path, text)


@contextmanager
def override_settings(spark, values):
    for key, value in values.items():
        spark.conf.set(key, value)
    try:
        yield
    finally:
        for key in values:
            spark.conf.unset(key)


@pytest.mark.parametrize("path", ["", "/", "file:///"])
def test_empty_or_root_path_is_rejected(path):
    with pytest.raises(InputError, match="empty or the root"):
        PathDestination(None, path, True, may_be_file=False)  # the constructor writes nothing


def test_overwrite_rejects_another_output_type_and_user_files(spark, trained_directory, tmp_path):
    model, table = shutil.copytree(trained_directory / "model", tmp_path / "model"), tmp_path / "table"
    write_directory(spark, table, 1)
    part = next(table.glob("part-*"))

    def check_destination(path, is_table):
        PathDestination(spark, str(path), True, may_be_file=is_table).check_writable([])

    for path, is_table, user_files in [
        (model, False, ["stages/notes.txt", "metadata/part-list.xlsx"]),
        (table, True, ["part-list.xlsx", f"{part.name.partition('.')[0]}.xlsx", f"{part.name}.bak"]),
    ]:
        check_destination(path, is_table)
        with pytest.raises(InputError, match="did not write"):
            check_destination(path, not is_table)
        for name in user_files:
            (path / name).touch()
            with pytest.raises(InputError, match="did not write"):
                check_destination(path, is_table)
            (path / name).unlink()


@pytest.mark.parametrize("character", ["#", "?", "%", " ", "é"])
def test_file_uri_with_special_characters_does_not_overwrite_a_sibling(tmp_path, character):
    (sibling := tmp_path / "run").write_text("kept")
    file = tmp_path / f"run{character}1.csv"
    write_text(f"file://{file}", "new")
    assert {path: path.read_text() for path in tmp_path.iterdir()} == {sibling: "kept", file: "new"}


def test_a_replaced_output_keeps_its_mode_and_the_links_to_it(spark, tmp_path):
    (file := tmp_path / "run#1.csv").touch(mode=0o600)
    (link := tmp_path / "latest.csv").symlink_to(file)
    for location in [link, f"file://{file}"]:
        write_text(location, str(location))
        assert (file.read_text(), stat.S_IMODE(file.stat().st_mode)) == (str(location), 0o600)
    (directory := tmp_path / "out[1] 12:30").mkdir(mode=0o700)
    write_directory(spark, directory, 1)
    assert link.is_symlink() and stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert sorted(tmp_path.iterdir()) == [link, directory, file]


@pytest.mark.parametrize("failing_name", ["out", "new"])
@pytest.mark.portability
def test_partial_rename_deletes_nothing(spark, tmp_path, monkeypatch, failing_name):
    write_directory(spark, tmp_path / "out", 2)
    rename = LocalFileSystem.rename

    def rename_non_atomically(files, source, target):
        if not source.endswith(f"/{failing_name}"):
            return rename(files, source, target)
        files.make_directory(target)
        part = max(files.list_directory(source))
        rename(files, f"{source}/{part}", f"{target}/{part}")
        raise OSError("Slow down")

    monkeypatch.setattr(LocalFileSystem, "rename", rename_non_atomically)
    with pytest.raises(InputError, match=r"Slow down\. Nothing was deleted.*s2spark-partial"):
        write_directory(spark, tmp_path / "out", 3)
    assert sum(len(pd.read_parquet(part)) for part in tmp_path.rglob("part-*")) == 2 + 3


@pytest.mark.classic
@pytest.mark.slow
def test_session_file_system_settings_apply_and_a_file_uri_stays_local(spark, trained_directory, tmp_path):
    (mounted := tmp_path / "mounted").mkdir()
    source = write_csv(make_table(), tmp_path / "in[1].csv")
    hadoop_settings = {
        "fs.viewfs.mounttable.cli.link./mount": mounted.as_uri(),
        "fs.defaultFS": "viewfs://cli/",
    }
    with override_settings(spark, hadoop_settings | {"fs.viewfs.impl.disable.cache": "true"}):
        write_directory(spark, "viewfs://cli/mount/out", 1, overwrite=False)
        with pytest.raises(InputError, match="--overwrite"):
            write_directory(spark, "/mount/out", 2, overwrite=False)
        (mounted / "out").chmod(0o750)
        write_directory(spark, "/mount/out", 3)
        for lambda1 in [1, 2]:
            S2NetRegressor(lambda1=lambda1).write().overwrite().save("/mount/stage")
    assert len(pd.read_parquet(mounted / "out")) == 3
    assert stat.S_IMODE((mounted / "out").stat().st_mode) == 0o750
    assert sorted(path.name for path in mounted.iterdir()) == ["out", "stage"]
    assert len(list(mounted.glob("stage/metadata/part-*"))) == 1

    with override_settings(spark, hadoop_settings):
        score_arguments = [
            "score",
            "--model",
            (trained_directory / "model").as_uri(),
            "--input",
            f"file://{source}",
            "--output",
        ]
        expect_success(*score_arguments, (tmp_path / "out.csv").as_uri())
        assert "would change" in expect_error(*score_arguments, source.as_uri(), "--overwrite")
    assert len(pd.read_csv(tmp_path / "out.csv")) == 40


@pytest.mark.portability
@pytest.mark.slow
def test_table_is_replaced_atomically_or_its_rows_are_kept(spark, tmp_path, monkeypatch):
    name = "spark_catalog.default.`replaced`"
    table = TableDestination(spark, name, overwrite=True)

    def list_staging_tables():
        return [row.tableName for row in spark.sql("show tables like 'replaced_*'").collect()]

    table.write(spark.range(1), None, {})
    table.write(spark.range(2).toDF("other"), None, {})
    with pytest.raises(Exception, match="scoring failed"):
        table.write(spark.range(1).select(F.raise_error("scoring failed").cast("int").alias("x")), None, {})
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="would delete the files"):
        table.write(spark.range(1), None, {"Path": str(tmp_path)})
    assert (spark.table(name).columns, spark.table(name).count(), list_staging_tables()) == (["other"], 2, [])

    def raise_catalog_error(*_):
        raise OSError("The catalog is gone")

    monkeypatch.setattr(TableDestination, "_replace_table", raise_catalog_error)
    with pytest.raises(InputError, match=r"catalog is gone.*All new rows are in .*replaced_partial"):
        table.write(spark.range(3), None, {})
    assert [spark.table(staging_name).count() for staging_name in list_staging_tables()] == [3]

    # An atomic format is replaced without a staging table, and the table format is preserved.
    monkeypatch.setattr(destination, "_ATOMIC_FORMATS", ("parquet",))
    monkeypatch.setattr(TableDestination, "_replace_table", lambda _, *arguments: calls.append(arguments))
    calls, frame = [], spark.range(4)
    table.write(frame, None, {})
    assert len(list_staging_tables()) == 1 and [
        (written_frame is frame, format_name) for written_frame, format_name, _ in calls
    ] == [(True, "parquet")]


def test_invalid_table_names_and_views_are_rejected(spark):
    for name in ["", "kept -- note", "kept;"]:
        with pytest.raises(InputError, match="not a valid table name"):
            TableDestination(spark, name, overwrite=True)
    spark.range(1).createOrReplaceTempView("a_view")
    with pytest.raises(InputError, match="is a view"):
        TableDestination(spark, "a_view", overwrite=True).check_writable([])


def test_a_command_in_another_thread_leaves_the_session_running(spark, tmp_path):
    arguments = ["score", "--model", tmp_path / "none", "--input", "in.csv", "--output", "out.csv"]
    with ThreadPoolExecutor(1) as pool:
        assert "no model" in pool.submit(expect_error, *arguments, "--master", "local").result()
    assert spark.range(3).count() == 3

"""Each page's samples run in order, and print what the page says that they do. So does the example notebook.

A `text` block right after a `python` block is what that prints. In a `console` block, each `$ s2spark` command is
followed by what it prints, and by `[exit status N]` unless that is 0. Spacing is free, and `...` skips anything.
"""

import io
import re
import shlex
from contextlib import redirect_stdout
from decimal import Decimal
from pathlib import Path

import pytest
from cli_helpers import run_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"^```(python|console)\n(.*?)^```\n(?:\n?```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
TOKEN = re.compile(r"(-?\d+\.\d+(?:[eE][-+]?\d+)?)|(\.\.\.|\w+|[^\s+|-])")  # table borders are ignored


def matches_output(expected, actual):
    """Return whether the outputs match. Decimals may differ by 5% or one last digit, as between Spark releases."""
    tokens = TOKEN.findall(actual)
    end_indices = {0}
    for decimal_token, text_token in TOKEN.findall(expected):
        if text_token == "...":
            end_indices = set(range(min(end_indices, default=len(tokens) + 1), len(tokens) + 1))
        else:
            end_indices = {
                end_index + 1
                for end_index in end_indices - {len(tokens)}
                if matches_token(decimal_token or text_token, "".join(tokens[end_index]))
            }
    return len(tokens) in end_indices


def matches_token(expected, actual):
    if not (TOKEN.match(expected)[1] and (TOKEN.match(actual)[1] or actual.isdecimal())):
        return expected == actual
    value = Decimal(expected)
    return abs(Decimal(actual) - value) <= max(abs(value) / 20, Decimal(10) ** value.as_tuple().exponent)


def run_samples(page, namespace):
    """Run the samples of `page` in `namespace`, and yield the expected and the actual output of each."""
    for language, code, expected in SAMPLE.findall(page.read_text()):
        if language == "python":
            with redirect_stdout(io.StringIO()) as actual:
                exec(compile(code, page.name, "exec"), namespace)
            yield expected or "...", actual.getvalue()
            continue
        for step in re.split(r"^\$ s2spark ", code.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            command, _, expected = step.partition("\n")
            result = run_command(*shlex.split(command))
            assert not result.status or f"[exit status {result.status}]" in expected, result.err
            yield expected, result.out + (f"[exit status {result.status}]" if result.status else "")


@pytest.mark.parametrize(
    ("expected", "actual", "is_match"),
    [
        ("| a| 0.25|\n...\n3 rows", "+--+\n|a |0.2567|\n|b |1.0|\n3 rows\n", True),
        ("error 0.25", "error 0.28", False),
        ("error 0.25", "error -0.25", False),
        ("3 rows", "4 rows", False),
        ("3 rows", "3 rows, 1 corrupt", False),
        ("a ... b ... c", "a c b", False),
    ],
)
def test_matches_output_distinguishes_matching_from_differing_output(expected, actual, is_match):
    assert matches_output(expected, actual) == is_match


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if SAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_sample_output_matches_the_page(spark, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = list(run_samples(page, {"spark": spark}))
    mismatches = [
        f"{expected}\nbut it printed\n\n{actual}"
        for expected, actual in pairs
        if not matches_output(expected, actual)
    ]
    assert not mismatches, "\n".join(mismatches)
    is_checked = any(expected != "..." for expected, _ in pairs) or re.search(
        "^assert ", page.read_text(), re.M
    )
    assert is_checked, "Show what a sample prints, such as:\n" + "\n".join(actual for _, actual in pairs)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_the_notebook_runs_and_shows_its_report(tmp_path, subprocess_settings):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples" / "instrument_change.ipynb", as_version=4)
    nbformat.validate(notebook)
    nbclient.execute(notebook, cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    stdout = "".join(output.get("text", "") for output in outputs)
    supervised_error, *adapted_errors = map(float, re.findall(r"RMSE ([\d.]+) mg", stdout))
    assert len(adapted_errors) == 2 and max(adapted_errors) < supervised_error
    assert int(re.findall(r"hold (\d+)%", stdout)[0]) >= 80
    assert any("by wavelength (nm)" in output.get("data", {}).get("text/html", "") for output in outputs)

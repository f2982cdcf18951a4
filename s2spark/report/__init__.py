"""The HTML report of a search model, and its one-line summary. `page`, `markup` and `plots` need matplotlib."""

from importlib.util import find_spec

from s2spark.exceptions import InputError
from s2spark.report.text import build_headline

__all__ = ["build_headline", "require_matplotlib"]


def require_matplotlib(subject: str = "The report") -> None:
    """Raise an `InputError` that starts with `subject` if matplotlib is not installed."""
    if find_spec("matplotlib") is None:
        raise InputError(f"{subject} needs the plot extra. Run: pip install matplotlib")

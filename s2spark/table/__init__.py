"""Parse and encode a table's columns, and the stages that `s2spark train` saves around the model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from s2spark.table.multi_output import MultiOutputDecoder
    from s2spark.table.stages import PredictionDecoder, TableEncoder

__all__ = ["MultiOutputDecoder", "PredictionDecoder", "TableEncoder"]


def __getattr__(name: str) -> Any:
    """Import a stage on first access, so that the other modules work without PySpark."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "multi_output" if name == "MultiOutputDecoder" else "stages"
    return getattr(import_module(f"{__name__}.{module}"), name)

"""Save stages as JSON and Parquet, and load them again. docs/saved-models.md describes the format."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from s2spark.persistence.stage import Persistable

__all__ = ["Persistable"]


def __getattr__(name: str) -> Any:
    """Import `Persistable` on first access, so that the other modules work without PySpark."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.stage"), name)

"""Build Spark SQL expressions as text.

Tables can have thousands of columns. A Column object costs several calls into the JVM, and a line of SQL
costs one, so wide expressions are written as text and work on arrays of values.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pyspark.sql.types import StructField

from s2spark.spark.columns import quote_name


def build_string(text: str) -> str:
    """Return a SQL literal for `text`, in hexadecimal so that no character is read as an escape or a ${variable}."""
    return f"string(X'{text.encode().hex()}')"


def build_string_array(texts: Iterable[str]) -> str:
    """Return SQL for an array of `texts`, as one literal, which Spark plans far faster than thousands."""
    texts = [text.replace("\0", " ") for text in texts]
    return f"split({build_string(chr(0).join(texts))}, chr(0))" if texts else build_array([], "string")


def build_array(items: Iterable[str], element_type: str) -> str:
    return f"cast(array({', '.join(items)}) as array<{element_type}>)"


def quote_column(name: str) -> str:
    """Return a column reference for SQL text, in which Spark substitutes a ${variable} even between backticks."""
    return f"identifier({build_string(quote_name(name))})" if "${" in name else quote_name(name)


def build_column_array(fields: Sequence[StructField], element_type: str) -> str:
    """Return SQL for an array of `fields`. Columns of one type share one cast, which Spark plans faster."""
    names = [quote_column(field.name) for field in fields]
    has_mixed_types = len({field.dataType.simpleString() for field in fields}) > 1
    return build_array(
        (f"{element_type}({name})" for name in names) if has_mixed_types else names, element_type
    )

"""The SQL that differs between engines: quoting, literals, array functions, and naming intermediate values.

An array index is always in the engine's own base, which is also that of a lambda's index parameter.
"""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from s2spark.exceptions import InputError, format_name_list

_IDENTIFIER = r"""`(?:[^`]|``)+`|"(?:[^"]|"")+"|[^.`"]+"""
_MAX_LINE_LENGTH = 100


class Dialect(ABC):
    """Builds SQL text. A parameter of type `str` is a SQL expression, unless it is called `text` or `name`."""

    index_base: ClassVar[int]
    string_type: ClassVar[str]
    timestamp_type: ClassVar[str]
    text_type_pattern: ClassVar[str]  # matches the result of `typeof` for a string column
    # Name prefix of the array functions `contains`, `max`, `min` and `position`.
    function_prefix: ClassVar[str]

    @abstractmethod
    def quote_identifier(self, name: str) -> str: ...

    @abstractmethod
    def build_string(self, text: str) -> str: ...

    @abstractmethod
    def build_array_type(self, element_type: str) -> str: ...

    @abstractmethod
    def build_array(self, items: Iterable[str]) -> str: ...

    @abstractmethod
    def build_json_constant(self, text: str, array_type: str) -> str:
        """Return the array of `array_type` that the JSON `text` encodes. It must contain only numbers and nulls."""

    @abstractmethod
    def build_transform(self, array: str, body: str, parameters: str = "x, i") -> str:
        """Return `array` mapped by the lambda `body`, whose `parameters` are an element and, optionally, its index."""

    @abstractmethod
    def build_filter(self, array: str, condition: str, parameter: str) -> str: ...

    @abstractmethod
    def build_position(self, array: str, value: str) -> str:
        """Return the index of the first `value` in `array`, or null."""

    @abstractmethod
    def build_slice(self, array: str, start_index: str, length: int) -> str: ...

    @abstractmethod
    def build_size(self, array: str) -> str: ...

    @abstractmethod
    def build_sum(self, array: str) -> str: ...

    @abstractmethod
    def build_dot_product(self, left: str, right: str) -> str:
        """Return the dot product of two arrays of one size that have no null element, or null if one is null."""

    @abstractmethod
    def build_replace(self, value: str, pattern: str) -> str:
        """Return `value` with a match of the anchored regular expression `pattern` replaced by its first group."""

    @abstractmethod
    def build_query(self, table: str, variables: Mapping[str, str], outputs: Mapping[str, str]) -> str:
        """Return a SELECT of the columns of `table` and of `outputs`, which maps names to expressions.

        Each of `variables` is evaluated once per row, and may refer to the earlier ones by name.
        """

    def quote_table(self, name: str) -> str:
        """Return a reference to the table `name`, whose identifiers are separated by dots and may be quoted."""
        if not re.fullmatch(rf"(?:{_IDENTIFIER})(?:\.(?:{_IDENTIFIER}))*", name):
            raise InputError(
                f"table must be a name such as readings, plant.readings or plant.`2026.readings`; got {name!r}."
            )
        identifiers = [
            identifier[1:-1].replace(identifier[0] * 2, identifier[0])
            if identifier[0] in '`"'
            else identifier
            for identifier in re.findall(_IDENTIFIER, name)
        ]
        return self._quote_qualified_name(identifiers)

    def _quote_qualified_name(self, identifiers: list[str]) -> str:
        return ".".join(map(self.quote_identifier, identifiers))

    def build_double(self, value: float) -> str:
        """Return a literal of type DOUBLE. Without an exponent, both engines would read a DECIMAL."""
        text = repr(float(value))
        if not np.isfinite(value):
            return f"CAST('{text}' AS DOUBLE)"
        literal = text if "e" in text else f"{text}e0"
        # After a minus sign, an unparenthesized negative number would start an SQL comment.
        return f"({literal})" if literal.startswith("-") else literal

    def build_double_array(self, values: ArrayLike) -> str:
        """Return a constant array of finite `values`, nested if they have several axes, with a line per vector.

        It is one string literal, which an engine plans far faster than a literal for each value.
        """
        values, array_type = np.asarray(values, float), "DOUBLE"
        for _ in range(values.ndim):
            array_type = self.build_array_type(array_type)
        text = json.dumps(values.tolist(), allow_nan=False).replace("], ", "],\n    ")
        return self.build_json_constant(text, array_type)

    def build_index_array(self, indices: Iterable[int | None]) -> str:
        """Return a constant array of the zero-based `indices`, converted to `index_base`."""
        values = [None if index is None else int(index) + self.index_base for index in indices]
        return self.build_json_constant(json.dumps(values), self.build_array_type("INT"))

    def build_string_array(self, texts: Iterable[str]) -> str:
        return self.build_array(map(self.build_string, texts))

    def build_element(self, array: str, index: int) -> str:
        """Return the element of `array` at the zero-based `index`."""
        return f"{array}[{index + self.index_base}]"

    def build_contains(self, array: str, value: str) -> str:
        return f"{self.function_prefix}_contains({array}, {value})"

    def build_max(self, array: str) -> str:
        return f"{self.function_prefix}_max({array})"

    def build_min(self, array: str) -> str:
        return f"{self.function_prefix}_min({array})"

    def build_any(self, array: str, condition: str) -> str:
        """Return whether `condition` is true for an element `x` of `array`, at index `i`. The result is never null."""
        return f"coalesce({self.build_contains(self.build_transform(array, condition), 'true')}, false)"

    def build_text(self, value: str) -> str:
        return f"CAST({value} AS {self.string_type})"

    def build_is_text(self, column: str) -> str:
        """Return whether `column` has a string type. An export does not know the types of the table's columns."""
        return f"(lower(substr(typeof({column}), 1, 4)) IN ({self.text_type_pattern}))"


class SparkDialect(Dialect):
    """Spark SQL 3.5 and later, with or without ANSI mode."""

    index_base, string_type, timestamp_type, function_prefix = 0, "STRING", "TIMESTAMP", "array"
    text_type_pattern = "'stri', 'char', 'varc'"

    def quote_identifier(self, name: str) -> str:
        return self._quote_qualified_name([name])

    def _quote_qualified_name(self, identifiers: list[str]) -> str:
        quoted = ".".join("`" + identifier.replace("`", "``") + "`" for identifier in identifiers)
        # Spark substitutes ${variable} and spark-sql splits at semicolons even inside backticks, so names with
        # special characters use IDENTIFIER().
        return f"IDENTIFIER({self.build_string(quoted)})" if re.search(r"\$\{|[;'\"\n\r]", quoted) else quoted

    def build_string(self, text: str) -> str:
        # Backslash escapes depend on spark.sql.parser.escapedStringLiterals, so special characters are hex-encoded.
        if text.isprintable() and not re.search(r"[\\';]|\$\{", text):
            return f"'{text}'"
        return f"CAST(X'{text.encode().hex()}' AS STRING)"

    def build_array_type(self, element_type: str) -> str:
        return f"ARRAY<{element_type}>"

    def build_array(self, items: Iterable[str]) -> str:
        return f"array({_join_items(items)})"

    def build_json_constant(self, text: str, array_type: str) -> str:
        return f"from_json('{text}', '{array_type}')"

    def build_transform(self, array: str, body: str, parameters: str = "x, i") -> str:
        return f"transform({array}, {f'({parameters})' if ',' in parameters else parameters} -> {body})"

    def build_filter(self, array: str, condition: str, parameter: str) -> str:
        return f"filter({array}, {parameter} -> {condition})"

    def build_position(self, array: str, value: str) -> str:
        return f"CAST(nullif(array_position({array}, {value}), 0) - 1 AS INT)"

    def build_slice(self, array: str, start_index: str, length: int) -> str:
        return f"slice({array}, {start_index} + 1, {length})"

    def build_size(self, array: str) -> str:
        return f"size({array})"

    def build_sum(self, array: str) -> str:
        return f"aggregate({array}, 0e0, (total, term) -> total + term)"

    def build_dot_product(self, left: str, right: str) -> str:
        return self.build_sum(f"zip_with({left}, {right}, (a, b) -> a * b)")

    def build_replace(self, value: str, pattern: str) -> str:
        return f"regexp_replace({value}, {self.build_string(pattern)}, '$1')"

    def build_query(self, table: str, variables: Mapping[str, str], outputs: Mapping[str, str]) -> str:
        # Spark 3.5 lacks SELECT * EXCEPT, and an alias cannot contain ${, so variables are struct fields in
        # lateral views.
        def build_view(name: str, columns: Mapping[str, str]) -> str:
            fields = ",\n  ".join(f"{self.build_string(key)}, {value}" for key, value in columns.items())
            return f"LATERAL VIEW inline(array(named_struct(\n  {fields}\n))) {name}"

        # Each view uses several of the analyzer's 100 iterations, so variables of equal depth share one view.
        levels = enumerate(_group_by_depth(variables), 1)
        return "\n".join(
            [
                "SELECT s2spark_input.*, s2spark_output.*",
                f"FROM {table} AS s2spark_input",
                *(build_view(f"s2spark_step_{depth}", columns) for depth, columns in levels),
                build_view("s2spark_output", outputs),
            ]
        )


class DuckDBDialect(Dialect):
    """DuckDB 1.3 and later, which have the `lambda` keyword."""

    index_base, string_type, timestamp_type, function_prefix = 1, "VARCHAR", "TIMESTAMPTZ", "list"
    text_type_pattern = "'varc', 'enum'"

    def quote_identifier(self, name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    def build_string(self, text: str) -> str:
        # Non-printable text is hex-encoded, because a client may normalize line breaks or truncate at a NUL.
        if text.isprintable():
            return "'" + text.replace("'", "''") + "'"
        return f"decode(from_hex('{text.encode().hex()}'))"

    def build_array_type(self, element_type: str) -> str:
        return f"{element_type}[]"

    def build_array(self, items: Iterable[str]) -> str:
        return f"[{_join_items(items)}]"

    def build_json_constant(self, text: str, array_type: str) -> str:
        return f"CAST('{text}' AS {array_type})"

    def build_transform(self, array: str, body: str, parameters: str = "x, i") -> str:
        return f"list_transform({array}, lambda {parameters}: {body})"

    def build_filter(self, array: str, condition: str, parameter: str) -> str:
        return f"list_filter({array}, lambda {parameter}: {condition})"

    def build_position(self, array: str, value: str) -> str:
        return f"list_position({array}, {value})"

    def build_slice(self, array: str, start_index: str, length: int) -> str:
        return f"list_slice({array}, {start_index}, {start_index} + {length - 1})"

    def build_size(self, array: str) -> str:
        return f"len({array})"

    def build_sum(self, array: str) -> str:
        return f"list_sum({array})"

    def build_dot_product(self, left: str, right: str) -> str:
        # `list_dot_product` is avoided: it fails on a null in any row of the batch, even a row excluded by CASE.
        return self.build_sum(self.build_transform(left, f"a * {right}[n]", "a, n"))

    def build_replace(self, value: str, pattern: str) -> str:
        return f"regexp_replace({value}, {self.build_string(pattern)}, '\\1')"

    def build_query(self, table: str, variables: Mapping[str, str], outputs: Mapping[str, str]) -> str:
        steps, source = [], table
        for name, value in variables.items():
            steps.append(f"{name}_step AS (SELECT *,\n  {value}\n  AS {name} FROM {source})")
            source = f"{name}_step"
        columns = [
            f"* EXCLUDE ({_join_items(variables)})",
            *(f"{value} AS {self.quote_identifier(name)}" for name, value in outputs.items()),
        ]
        return "\n".join(["WITH " + ",\n".join(steps), "SELECT " + ",\n  ".join(columns), f"FROM {source}"])


DIALECTS: Mapping[str, Dialect] = {"spark": SparkDialect(), "duckdb": DuckDBDialect()}


def get_dialect(name: str) -> Dialect:
    if name not in DIALECTS:
        raise InputError(f"dialect must be one of {format_name_list(list(DIALECTS))}; got {name!r}.")
    return DIALECTS[name]


def _group_by_depth(variables: Mapping[str, str]) -> list[dict[str, str]]:
    """Return `variables` in the fewest groups in which each refers only to those of earlier groups."""
    depths: dict[str, int] = {}
    groups: dict[int, dict[str, str]] = {}
    for name, value in variables.items():
        depths[name] = 1 + max(
            (depths.get(reference, 0) for reference in re.findall(r"s2spark_\w+", value)), default=0
        )
        groups.setdefault(depths[name], {})[name] = value
    return list(groups.values())


def _join_items(items: Iterable[str]) -> str:
    """Return `items` separated by commas, with line breaks only between items."""
    lines = [""]
    for item in items:
        if lines[-1] and len(lines[-1]) + len(item) > _MAX_LINE_LENGTH:
            lines.append("")
        lines[-1] += f", {item}" if lines[-1] else item
    return ",\n    ".join(lines)

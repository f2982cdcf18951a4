"""Transfer a features column to Python as flat buffers, keeping sparse vectors sparse.

Every task unpickles this module's code, so it imports pyspark.ml only inside functions: that import would add about a
second to the first task of each Python worker.
"""

from __future__ import annotations

from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import (
    ArrayType,
    BooleanType,
    DoubleType,
    FloatType,
    NumericType,
    StructField,
    UserDefinedType,
)

from s2spark.exceptions import InputError
from s2spark.spark.columns import find_column


@dataclass(frozen=True)
class FeaturesColumn:
    """A column of ML vectors or of arrays of numbers."""

    column: Column
    field: StructField

    @classmethod
    def from_frame(cls, frame: DataFrame, name: str) -> FeaturesColumn:
        from pyspark.ml.linalg import VectorUDT

        column, field = find_column(frame, name, "featuresCol")
        data_type = field.dataType
        if isinstance(data_type, ArrayType) and isinstance(data_type.elementType, NumericType | BooleanType):
            is_floating_point = isinstance(data_type.elementType, DoubleType | FloatType)
            return cls(column if is_floating_point else column.cast("array<double>"), field)
        if not isinstance(data_type, VectorUDT):
            raise InputError(
                f"Column '{name}' (featuresCol) is {data_type.simpleString()}, not a pyspark.ml vector or an "
                "array of numbers. Make one with VectorAssembler."
            )
        return cls(column, field)

    @property
    def is_vector(self) -> bool:
        return isinstance(self.field.dataType, UserDefinedType)

    @property
    def declared_feature_count(self) -> int | None:
        attributes = self.field.metadata.get("ml_attr", {})
        return attributes.get("num_attrs") or sum(map(len, attributes.get("attrs", {}).values())) or None

    def get_names(self) -> dict[int, str]:
        """Return the feature names in the column's metadata, by index."""
        groups = self.field.metadata.get("ml_attr", {}).get("attrs", {}).values()
        return {
            attribute["idx"]: attribute["name"]
            for attributes in groups
            for attribute in attributes
            if "name" in attribute
        }

    def to_vector(self) -> Column:
        from pyspark.ml.functions import array_to_vector

        return self.column if self.is_vector else array_to_vector(self.column)

    def to_array(self) -> Column:
        from pyspark.ml.functions import vector_to_array

        return vector_to_array(self.column) if self.is_vector else self.column

    def select_values(self) -> Column:
        return F.unwrap_udt(self.column)["values"] if self.is_vector else self.column

    def select_size(self) -> Column:
        stored_count = F.array_size(self.select_values())
        return F.coalesce(F.unwrap_udt(self.column)["size"], stored_count) if self.is_vector else stored_count

    def to_flat_columns(self) -> list[Column]:
        """Return the columns `size` (−1 for a null), `values` and, for vectors, `indices`.

        No list is null, as Spark takes several times longer to write a null list to Arrow than an empty one.
        """
        if not self.is_vector:
            return [F.coalesce(self.select_size(), F.lit(-1)).alias("size"), self.column.alias("values")]
        struct = F.unwrap_udt(self.column)
        values, no_indices = struct["values"], F.expr("cast(array() as array<int>)")
        return [
            F.coalesce(struct["size"], F.array_size(values), F.lit(-1)).alias("size"),
            values.alias("values"),
            F.coalesce(struct["indices"], no_indices).alias("indices"),
        ]

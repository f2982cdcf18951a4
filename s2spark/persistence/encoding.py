"""Encode a stage as strict JSON. A value that JSON cannot represent becomes an object with a "$type"."""

from __future__ import annotations

import importlib
from typing import Any, Self

from pyspark.ml.param import Param, Params
from pyspark.ml.util import Identifiable, MLWritable

from s2spark.exceptions import InputError
from s2spark.persistence.reading import TYPE_KEY, SavedStage, StateDecoder
from s2spark.persistence.writing import StateEncoder


class Stateful(Params):
    """A stage that can be restored from its Params and the result of `_get_state`."""

    def _get_state(self) -> dict[str, Any]:
        """Return the fitted state: JSON values, NumPy arrays, pandas DataFrames and other stages."""
        return {}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        """Return a stage with this `state`. Its uid and Params are set afterwards."""
        return cls()


class Encoder(StateEncoder):
    """Encodes a stage, and collects what is stored outside the JSON: large arrays, and other libraries' stages."""

    def __init__(self) -> None:
        super().__init__()
        self.foreign_stages: list[MLWritable] = []

    def encode_stage(self, stage: Stateful) -> dict[str, Any]:
        return {
            "class": _get_public_class_name(type(stage)),
            "uid": stage.uid,
            "paramMap": self.encode_value({param.name: value for param, value in stage._paramMap.items()}),
            "defaultParamMap": self.encode_value(
                {param.name: value for param, value in stage._defaultParamMap.items()}
            ),
            "state": self.encode_value(stage._get_state()),
        }

    def _encode_object(self, value: Any) -> Any:
        match value:
            case Param():
                return {TYPE_KEY: "param", "parent": value.parent, "name": value.name}
            case Stateful():
                return {TYPE_KEY: "stage", **self.encode_stage(value)}
            case MLWritable():
                self.foreign_stages.append(value)
                return {
                    TYPE_KEY: "foreign",
                    "class": _get_public_class_name(type(value)),
                    "index": len(self.foreign_stages) - 1,
                }
        return super()._encode_object(value)


class Decoder(StateDecoder):
    """The inverse of `Encoder`."""

    def decode_stage(self, saved: dict[str, Any]) -> Stateful:
        decoded: SavedStage = super().decode_stage(saved)
        stage = find_class(saved["class"], Stateful)._from_state(decoded.state)
        stage._resetUid(decoded.uid)
        stage._paramMap = {}
        return stage._setDefault(**decoded.default_params)._set(**decoded.explicit_params)

    def decode_param(self, parent_uid: str, name: str) -> Param:
        # `Param` equality compares only the parent uid and the name, and loading preserves every uid.
        parent = Identifiable()
        parent.uid = parent_uid
        return Param(parent, name, "")


def find_class(name: str, base: type) -> Any:
    """Return the class with the qualified `name`, which must be a subclass of `base`."""
    module, _, attribute = name.rpartition(".")
    try:
        stage_class = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError):
        raise InputError(
            f"The saved model needs the class {name}. Install the package that has it."
        ) from None
    if not (isinstance(stage_class, type) and issubclass(stage_class, base)):
        raise ValueError(f"{name} is not a subclass of {base.__name__}")
    return stage_class


def _get_public_class_name(cls: type) -> str:
    """Return s2spark.tuning.X rather than s2spark.tuning.search.X, so that files may move between releases."""
    module_path = cls.__module__.split(".")
    return ".".join([*(module_path[:2] if module_path[0] == "s2spark" else module_path), cls.__name__])

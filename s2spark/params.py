"""The base classes of every stage's Params: keyword-only constructors, validated values, and column Params.

A stage declares each Param, with its default, once:

    class Stage(Estimator, HasFeaturesCol, HasLabelCol):
        tol = declare_param("the convergence tolerance.", require_at_least(0), default=1e-6)

        def __init__(self, *, tol: float | None = None, labelCol: str | None = None) -> None:
            super().__init__(**get_keyword_arguments(locals()))
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, TypeVar

from pyspark.ml.param import Param, Params, TypeConverters, shared

from s2spark.exceptions import InputError

T = TypeVar("T")


class _DeclaredParam(Param[T]):
    """A Param that is named after its attribute, stores its default, and prefixes errors with its name."""

    def __init__(self, doc: str, convert: Callable[[Any], T], default: T | None) -> None:
        super().__init__(Params._dummy(), "", doc, self._convert_value)
        self._convert, self.default = convert, default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def _convert_value(self, value: Any) -> T:
        try:
            return self._convert(value)
        except InputError as error:
            raise InputError(f"{self.name} {str(error).removeprefix(f'{self.name} ')}") from None


def declare_param(doc: str, convert: Callable[[Any], T], default: T | None = None) -> Param[T]:
    """Return a new Param. `convert` is one of Spark's TypeConverters, or a converter from this module."""
    return _DeclaredParam(doc, convert, default)


def require_one_of(*choices: str) -> Callable[[Any], str]:
    """Return a converter that accepts `choices`, case-insensitively."""

    def convert_value(value: Any) -> str:
        if (name := TypeConverters.toString(value).lower()) not in choices:
            raise InputError(f"must be one of {', '.join(map(repr, choices))}, not {value!r}.")
        return name

    return convert_value


def require_at_least(minimum: float) -> Callable[[Any], float]:
    """Return a converter that accepts a float from `minimum` to infinity, inclusive."""

    def convert_value(value: Any) -> float:
        if not (float_value := TypeConverters.toFloat(value)) >= minimum:
            raise InputError(f"must be at least {minimum}, not {value}.")
        return float_value

    return convert_value


def require_integer(minimum: int) -> Callable[[Any], int]:
    """Return a converter that accepts an integer of at least `minimum`."""
    return lambda value: int(require_at_least(minimum)(TypeConverters.toInt(value)))


def to_fraction(value: Any) -> float:
    """Return `value` as a float in [0, 1], or raise InputError."""
    if not 0 <= (fraction := TypeConverters.toFloat(value)) <= 1:
        raise InputError(f"must be from 0 to 1, not {value}.")
    return fraction


def to_fold_count(value: Any) -> int:
    """Return `value` as a fold count, which is 0 or at least 2, or raise InputError."""
    if (fold_count := require_integer(0)(value)) == 1:
        raise InputError("must be 0 (training errors) or at least 2, not 1.")
    return fold_count


def require_instance(expected_class: type[T] | Any) -> Callable[[Any], T]:
    """Return a converter that accepts an instance of `expected_class`."""

    def convert_value(value: Any) -> T:
        if not isinstance(value, expected_class):
            raise TypeError(f"Expected an instance of {expected_class.__name__}, not {value!r}.")
        return value

    return convert_value


def to_param_maps(value: Any) -> list[dict[Param, Any]]:
    """Return `value` as a list of param maps, such as ParamGridBuilder builds, or raise TypeError."""
    param_maps: list[Any] = list(value) if isinstance(value, list | tuple) else [None]
    if not all(
        isinstance(param_map, dict) and all(isinstance(key, Param) for key in param_map)
        for param_map in param_maps
    ):
        raise TypeError("Expected a list of {Param: value} dicts, as ParamGridBuilder().build() returns.")
    return param_maps


def get_keyword_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a constructor's keyword arguments, given its `locals()`."""
    return {name: value for name, value in arguments.items() if name not in ("self", "__class__")}


class KeywordParams(Params):
    """Params that the constructor and `setParams` take by keyword. `None` leaves or makes a Param unset."""

    def __init__(self, **params: Any) -> None:
        super().__init__()
        declared = (param for param in self.params if isinstance(param, _DeclaredParam))
        self._setDefault(**{param.name: param.default for param in declared if param.default is not None})
        self.setParams(**params)

    def setParams(self, **params: Any) -> Self:
        """Set several Params by name."""
        for name, value in params.items():
            if not self.hasParam(name):
                valid_names = ", ".join(param.name for param in self.params)
                raise TypeError(f"{type(self).__name__} has no Param '{name}'. It has: {valid_names}.")
            if value is None:
                self.clear(self.getParam(name))
            else:
                self._set(**{name: value})
        return self

    def _get_optional_param(self, param: Param[T]) -> T | None:
        """Return the value of `param`, or None if it has none. As in Spark, an empty string counts as unset."""
        # `isDefined` is not used, because autolog.py overrides it to return False for `estimator` during autologging.
        value = self.getOrDefault(param) if self.isSet(param) or self.hasDefault(param) else None
        return None if isinstance(value, str) and not value else value

    def _get_required(self, param: Param[T]) -> T:
        """Return the value of `param`, or raise InputError if it has none."""
        if (value := self._get_optional_param(param)) is None:
            raise InputError(f"{type(self).__name__} has no {param.name}. Pass {param.name}=… to it.")
        return value


class HasUnlabeledCol(KeywordParams):
    unlabeledCol = declare_param(
        "a boolean column that is true on unlabeled rows, whose label is then not read. "
        "Rows with a null or NaN label are unlabeled in any case.",
        TypeConverters.toString,
    )

    def getUnlabeledCol(self) -> str | None:
        return self._get_optional_param(self.unlabeledCol)

    def setUnlabeledCol(self, value: str | None) -> Self:
        return self.setParams(unlabeledCol=value)


class HasGroupCol(KeywordParams):
    groupCol = declare_param(
        "a column of any type, such as a sample's id, whose labeled rows share a fold where they share a value.",
        TypeConverters.toString,
    )

    def getGroupCol(self) -> str | None:
        return self._get_optional_param(self.groupCol)

    def setGroupCol(self, value: str | None) -> Self:
        return self.setParams(groupCol=value)


class HasFeaturesCol(KeywordParams, shared.HasFeaturesCol):
    def setFeaturesCol(self, value: str) -> Self:
        return self.setParams(featuresCol=value)


class HasLabelCol(KeywordParams, shared.HasLabelCol):
    def setLabelCol(self, value: str) -> Self:
        return self.setParams(labelCol=value)


class HasPredictionCol(KeywordParams, shared.HasPredictionCol):
    def setPredictionCol(self, value: str) -> Self:
        return self.setParams(predictionCol=value)


class HasProbabilityCol(KeywordParams, shared.HasProbabilityCol):
    def setProbabilityCol(self, value: str) -> Self:
        return self.setParams(probabilityCol=value)


class HasRawPredictionCol(KeywordParams, shared.HasRawPredictionCol):
    def setRawPredictionCol(self, value: str) -> Self:
        return self.setParams(rawPredictionCol=value)


class HasWeightCol(KeywordParams, shared.HasWeightCol):
    def getWeightCol(self) -> str | None:  # type: ignore[override]
        return self._get_optional_param(self.weightCol)

    def setWeightCol(self, value: str | None) -> Self:
        return self.setParams(weightCol=value)


class HasValidationIndicatorCol(KeywordParams, shared.HasValidationIndicatorCol):
    def getValidationIndicatorCol(self) -> str | None:  # type: ignore[override]
        return self._get_optional_param(self.validationIndicatorCol)

    def setValidationIndicatorCol(self, value: str | None) -> Self:
        return self.setParams(validationIndicatorCol=value)


class HasSeed(KeywordParams):
    """The `seed` Param. Its default is fixed, whereas Spark's default differs between processes."""

    seed = declare_param(
        "the random seed, used for example to assign folds.", TypeConverters.toInt, default=0
    )

    def getSeed(self) -> int:
        return self.getOrDefault(self.seed)

    def setSeed(self, value: int) -> Self:
        return self.setParams(seed=value)

"""The Param conventions that every public stage follows."""

import inspect

import pytest
from pyspark.ml import Model
from pyspark.ml.param import Params

import s2spark
from s2spark import InputError, TriAdjEvaluator, TriAdjSelector

PUBLIC_OBJECTS = [getattr(s2spark, name) for name in s2spark.__all__]
STAGE_CLASSES = [
    stage_class
    for stage_class in PUBLIC_OBJECTS
    if inspect.isclass(stage_class) and issubclass(stage_class, Params)
]


@pytest.mark.parametrize("stage_class", STAGE_CLASSES)
def test_a_stage_needs_no_arguments_and_has_a_getter_for_each_param(stage_class):
    stage = stage_class()
    for param in stage.params:
        assert hasattr(stage, f"get{param.name[0].upper()}{param.name[1:]}")


@pytest.mark.parametrize(
    "stage_class", [stage_class for stage_class in STAGE_CLASSES if not issubclass(stage_class, Model)]
)
def test_each_param_is_a_keyword_and_has_a_chainable_setter(stage_class):
    stage, arguments = stage_class(), inspect.signature(stage_class).parameters
    assert {name for name, argument in arguments.items() if argument.kind == argument.KEYWORD_ONLY} == set(
        arguments
    )
    assert set(arguments) == {param.name for param in stage.params}
    for param in filter(stage.hasDefault, stage.params):
        setter = getattr(stage, f"set{param.name[0].upper()}{param.name[1:]}")
        assert setter(stage.getOrDefault(param)) is stage and stage.isSet(param)


def test_none_means_unset():
    evaluator = TriAdjEvaluator(method="TRI", metric=None)
    assert evaluator.getMethod() == "tri" and not evaluator.isSet("metric")
    assert evaluator.setParams(method=None).getMethod() == "adj"


def test_invalid_names_and_values_raise_when_set():
    with pytest.raises(TypeError, match="no Param 'methods'"):
        TriAdjEvaluator().setParams(methods="tri")
    with pytest.raises(InputError, match="method must be one of 'adj', 'tri', not 'cv'"):
        TriAdjEvaluator(method="cv")
    with pytest.raises(InputError, match="numFolds must be 0"):
        TriAdjSelector(numFolds=1)
    with pytest.raises(TypeError, match="ParamGridBuilder"):
        TriAdjSelector(estimatorParamMaps=[{"maxDepth": 2}])

"""Log a model to MLflow as a pyfunc model, which includes the package code and is served without Spark."""

from __future__ import annotations

import inspect
import json
import os
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from s2spark.exceptions import InputError
from s2spark.export.serving import ServedModel
from s2spark.inference import load_model
from s2spark.inference.loading import flatten_stages, read_local_stage
from s2spark.persistence.reading import SavedStage
from s2spark.persistence.writing import write_stages

if TYPE_CHECKING:
    from mlflow.models.model import ModelInfo

# MLflow appends the `mlflow` requirement automatically.
_REQUIREMENTS = ("numpy", "pandas", "pyarrow", "scipy", "threadpoolctl")
_PARAMS_FILE = "params.json"  # the keyword arguments of `load_model`
_MAX_EXAMPLE_ROWS = 5


def log_model(
    model: Any,
    name: str = "model",
    *,
    input_example: Any = None,
    **options: Any,
) -> ModelInfo:
    """Log `model`, a fitted stage, a PipelineModel or the local path of a saved one, and return its `ModelInfo`.

    Up to five rows of `input_example`, a pandas or Spark DataFrame, are stored with it. The keywords of
    `load_model` in `options`, such as `lowerCol`, apply to the logged model. The others, such as
    `registered_model_name`, are passed to `mlflow.pyfunc.log_model`.
    """
    params = {key: options.pop(key) for key in load_model.__kwdefaults__ or () if key in options}
    try:
        import mlflow.pyfunc
    except ModuleNotFoundError as error:
        raise InputError("log_model needs MLflow 3 or later. Run: pip install mlflow") from error

    stages = flatten_stages(_read_stage(model))
    if options.get("conda_env") is None and options.get("pip_requirements") is None:
        # Requirements are explicit, because MLflow's inference would include pyspark and s2spark.
        requirements = [f"{package}=={version(package)}" for package in _REQUIREMENTS]
        options["pip_requirements"] = [*requirements, *(options.pop("extra_pip_requirements", None) or [])]
    with tempfile.TemporaryDirectory() as directory:
        # The stages are written again, so that unrelated files in the saved model's directory are not uploaded.
        write_stages(stages, data_path := Path(directory, "model"))
        (data_path / _PARAMS_FILE).write_text(json.dumps(params))
        served_model = _load_pyfunc(data_path)
        example = (
            None if input_example is None else served_model.select_inputs(_collect_example(input_example))
        )
        served_model.validate_outputs(example)
        options.setdefault("signature", served_model.build_signature(example))
        if "uv_project_path" in inspect.signature(mlflow.pyfunc.log_model).parameters:
            # Otherwise MLflow copies the working directory's uv.lock, which would install PySpark on the server.
            options.setdefault("uv_project_path", directory)
        return mlflow.pyfunc.log_model(
            name=name,
            loader_module=__name__,
            data_path=str(data_path),
            code_paths=[str(Path(__file__).parent), *(options.pop("code_paths", None) or [])],
            input_example=example,
            **options,
        )


def _load_pyfunc(data_path: str | os.PathLike[str]) -> ServedModel:
    """Return the model that `log_model` stored. MLflow calls this function by its name."""
    return ServedModel(load_model(data_path, **json.loads(Path(data_path, _PARAMS_FILE).read_text())))


def _read_stage(model: Any) -> SavedStage:
    """Return `model`, a fitted Spark stage or the local path of a saved one, as a `SavedStage`."""
    if isinstance(model, str | os.PathLike):
        return read_local_stage(model)
    if not hasattr(model, "transform") or not hasattr(model, "extractParamMap"):
        raise InputError(
            f"model must be a fitted stage, a PipelineModel or the path of a saved one; got {type(model).__name__}."
        )
    return SavedStage.from_stage(model)


def _collect_example(example: Any) -> pd.DataFrame:
    """Return the first rows of the pandas or Spark DataFrame `example`."""
    if hasattr(example, "sparkSession"):
        example = example.limit(_MAX_EXAMPLE_ROWS).toPandas()
    if not isinstance(example, pd.DataFrame):
        raise InputError(f"input_example must be a pandas or Spark DataFrame; got {type(example).__name__}.")
    if example.empty:
        raise InputError("input_example has no rows. Pass at least one, or omit it.")
    return example.head(_MAX_EXAMPLE_ROWS)

"""Predict with a saved model in a plain Python process. This package does not import PySpark."""

from s2spark.inference.loading import convert_stage, load_model
from s2spark.inference.model import InferenceModel
from s2spark.inference.model_step import ModelStep
from s2spark.inference.steps import AssemblerStep, WeighterStep
from s2spark.model.preprocessors import PreprocessorStep, SavitzkyGolayStep, SnvStep
from s2spark.table.decoder import DecoderStep
from s2spark.table.encoder import EncoderStep

__all__ = [
    "AssemblerStep",
    "DecoderStep",
    "EncoderStep",
    "InferenceModel",
    "ModelStep",
    "PreprocessorStep",
    "SavitzkyGolayStep",
    "SnvStep",
    "WeighterStep",
    "convert_stage",
    "load_model",
]

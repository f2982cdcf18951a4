"""Convert a loaded model to SQL, to coefficients, or to a model that MLflow serves. It does not import PySpark."""

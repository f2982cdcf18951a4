"""The numerical code, in NumPy and SciPy. It does not import PySpark."""

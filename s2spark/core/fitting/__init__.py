"""Compute the coefficients of candidates: the execution plan and the solvers."""

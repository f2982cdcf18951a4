"""The data structures of a fit: blocks of rows, their moments and their folds."""

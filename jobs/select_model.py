"""`s2spark select` for spark-submit. It takes the same arguments."""

import sys

from s2spark.cli import main

if __name__ == "__main__" and (status := main(["select", *sys.argv[1:]])):
    sys.exit(status)  # Databricks can report any call to sys.exit as a failure, even with status 0

"""`spark-submit jobs/runs.py ARGS` is equivalent to `cfspark runs ARGS`."""

import sys

from cfspark.cli import main

main(["runs", *sys.argv[1:]])

"""`spark-submit jobs/run.py ARGS` is equivalent to `cfspark run ARGS`."""

import sys

from cfspark.cli import main

main(["run", *sys.argv[1:]])

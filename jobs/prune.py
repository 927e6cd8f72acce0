"""`spark-submit jobs/prune.py ARGS` is equivalent to `cfspark prune ARGS`."""

import sys

from cfspark.cli import main

main(["prune", *sys.argv[1:]])

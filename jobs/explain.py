"""`spark-submit jobs/explain.py ARGS` is equivalent to `cfspark explain ARGS`."""

import sys

from cfspark.cli import main

main(["explain", *sys.argv[1:]])

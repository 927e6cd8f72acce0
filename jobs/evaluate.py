"""`spark-submit jobs/evaluate.py ARGS` is equivalent to `cfspark evaluate ARGS`."""

import sys

from cfspark.cli import main

main(["evaluate", *sys.argv[1:]])

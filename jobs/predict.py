"""`spark-submit jobs/predict.py ARGS` is equivalent to `cfspark predict ARGS`."""

import sys

from cfspark.cli import main

main(["predict", *sys.argv[1:]])

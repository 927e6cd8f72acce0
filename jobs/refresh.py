"""`spark-submit jobs/refresh.py ARGS` is equivalent to `cfspark refresh ARGS`."""

import sys

from cfspark.cli import main

main(["refresh", *sys.argv[1:]])

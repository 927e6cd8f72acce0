"""`spark-submit jobs/tune.py ARGS` is equivalent to `cfspark tune ARGS`."""

import sys

from cfspark.cli import main

main(["tune", *sys.argv[1:]])

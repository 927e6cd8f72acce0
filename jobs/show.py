"""`spark-submit jobs/show.py ARGS` is equivalent to `cfspark show ARGS`."""

import sys

from cfspark.cli import main

main(["show", *sys.argv[1:]])

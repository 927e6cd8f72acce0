"""`spark-submit jobs/rollback.py ARGS` is equivalent to `cfspark rollback ARGS`."""

import sys

from cfspark.cli import main

main(["rollback", *sys.argv[1:]])

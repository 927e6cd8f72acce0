"""Runs SQL statements and cfspark commands in one JVM, which has the jars that a test needs.

The arguments are Spark's settings and the steps, as JSON. A step is SQL, or a command's arguments.
"""

import json
import sys

from cfspark.distributed.session import start_session
from tests.command import run_cli

if __name__ == "__main__":
    settings, steps = map(json.loads, sys.argv[1:])
    spark = start_session(settings, small=True)
    for step in steps:
        if isinstance(step, str):
            spark.sql(step)
        else:
            run_cli(*step)

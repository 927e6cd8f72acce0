"""Spark's Python daemon for local mode, which imports the tasks' modules once.

Spark forks its workers from this process, so they share whatever it has imported.
"""

import gc
import importlib
import sys

if __name__ == "__main__":
    # Spark's zips hold no bytecode, and each task searches them. The same code is installed.
    sys.path[:] = [path for path in sys.path if not path.endswith((".zip", ".jar"))]
    from pyspark import daemon

    for module in (
        "cfspark.ingest.event_reader",
        "cfspark.evaluation.evaluator",
        "cfspark.models.registry",
    ):
        importlib.import_module(module)
    # A worker collects garbage after each task, and need not traverse these modules.
    gc.freeze()
    daemon.manager()

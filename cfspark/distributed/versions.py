"""Refuses the combinations of PySpark, Python and Java that cannot run cfspark."""

import sys
from importlib.util import find_spec

import pyspark

from cfspark.common.errors import InputError
from cfspark.distributed.backend import parse_version

_MIN_SPARK_VERSION = (3, 5)
# Spark 3.5's Arrow library calls a constructor of `DirectByteBuffer` that Java 21 removed.
_MAX_JAVA_VERSION_FOR_SPARK_3 = 20


def check_versions() -> None:
    """Raise `InputError` for an unusable combination. Java is checked if the JVM has started."""
    spark_version = parse_version(pyspark.__version__)
    if spark_version >= (4, 0):
        return
    name = f"PySpark {pyspark.__version__}"
    if spark_version < _MIN_SPARK_VERSION:
        raise InputError(f"{name} is not supported. Use PySpark 3.5 or 4.")
    if not find_spec("distutils"):
        raise InputError(
            f"{name} imports distutils, which Python 3.{sys.version_info.minor} does not have. "
            "Use Python 3.11 or PySpark 4."
        )
    if (jvm := pyspark.SparkContext._jvm) is not None:
        java_version = jvm.java.lang.System.getProperty("java.specification.version")
        if parse_version(java_version)[0] > _MAX_JAVA_VERSION_FOR_SPARK_3:
            raise InputError(
                f"{name} cannot send Arrow data to Python on Java {java_version}. "
                "Set JAVA_HOME to Java 17, or use PySpark 4."
            )

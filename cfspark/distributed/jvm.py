"""Options for a JVM that cfspark starts itself, in local mode."""

import atexit
import os
import shutil
from pathlib import Path

import pyspark

from cfspark.common.cache_directory import get_cache_directory

# Most objects are short-lived, and a growing young generation would only cause page faults.
_OPTIONS = ("-XX:+UseParallelGC", "-Xmn256m", "-XX:+UseTransparentHugePages", "-Xlog:disable")


def build_jvm_options(is_small_input: bool) -> str:
    """A small job ends before the optimising compiler has repaid the core that it uses."""
    compiler_options = ["-XX:TieredStopAtLevel=1"] if is_small_input else []
    return " ".join([*_OPTIONS, *compiler_options, *_get_class_archive_options()])


def _get_class_archive_options() -> list[str]:
    """Class loading is half of Spark's start, so the first JVM archives its classes."""
    java_home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=java_home and f"{java_home}/bin")
    # A dynamic archive extends the one that ships with the JDK.
    base_archive = java and Path(java).resolve().parent.parent / "lib/server/classes.jsa"
    if not base_archive or not base_archive.exists() or not str(pyspark.__file__).endswith(".py"):
        return []
    jars = Path(os.environ.get("SPARK_HOME") or Path(pyspark.__file__).parent, "jars")
    directory = jars.exists() and get_cache_directory(
        repr([(path, path.stat().st_mtime) for path in (base_archive, jars)]).encode()
    )
    if not directory:
        return []
    archive, temporary_archive = directory / "spark.jsa", directory / f"{os.getpid()}.jsa"
    if archive.exists():
        return [f'"-XX:SharedArchiveFile={archive}"']
    atexit.register(_commit_class_archive, temporary_archive, archive)
    return [f'"-XX:ArchiveClassesAtExit={temporary_archive}"']


def _commit_class_archive(temporary_archive: Path, archive: Path) -> None:
    """Stop the JVM, which writes `temporary_archive` as it exits, and rename it on success."""
    if context := pyspark.SparkContext._active_spark_context:
        context.stop()
    process = getattr(pyspark.SparkContext._gateway, "proc", None)
    if process is not None:
        process.stdin.close()
        if process.wait() == 0 and temporary_archive.exists():
            temporary_archive.replace(archive)
    temporary_archive.unlink(missing_ok=True)

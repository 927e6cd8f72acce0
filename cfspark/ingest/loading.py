"""Opens sources with Spark's readers, and translates the errors that they raise."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import TYPE_CHECKING
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from cfspark.common.errors import InputError
from cfspark.common.filesystem import escape_glob, resolve_uri
from cfspark.common.redaction import redact_location, redact_secrets
from cfspark.distributed.backend import can_open_local_files
from cfspark.ingest.discovery import SourceFile
from cfspark.ingest.inspection import FileGroup
from cfspark.ingest.positions import FILE
from cfspark.ingest.source_settings import Source

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

# Above this number of paths Spark lists them in a job, which takes longer than reading small files.
_LISTING_THRESHOLD = "spark.sql.sources.parallelPartitionDiscovery.threshold"
# Without it some drivers buffer an entire result. With it, Spark also turns off PostgreSQL's
# autocommit, which that driver needs in order to use a cursor.
_JDBC_FETCH_SIZE = 10_000
_UNCOMPRESSED_LOCAL_URI = re.compile(r"file:.*(?<!\.gz)(?<!\.bz2)", re.DOTALL)
_ERROR_BOILERPLATE = re.compile(r"^.*(Exception|Error): |\[[A-Z_.]+\] | SQLSTATE.*| Did you mean.*")
# Hadoop's default local file system fails on the checksum path of a file with a colon in its name.
_NO_CHECKSUM_OPTIONS = {
    "fs.file.impl": "org.apache.hadoop.fs.RawLocalFileSystem",
    "fs.file.impl.disable.cache": "true",
}


def quote_identifier(column: str) -> str:
    return "`" + column.replace("`", "``") + "`"


def is_mentioned(column: str, sql: str) -> bool:
    """Whether `sql` may refer to `column`."""
    return bool(re.search(rf"(?<!\w){re.escape(column)}(?!\w)", sql, re.IGNORECASE))


@contextmanager
def translate_spark_errors(source: Source, action: str | None = None) -> Iterator[None]:
    """Re-raise a Spark error about `source` as a one-line `InputError`, with secrets redacted."""
    from py4j.protocol import Py4JJavaError  # type: ignore[import-untyped]
    from pyspark.errors import PySparkException, PythonException

    # PySpark logs a failed query with its stack trace before it raises.
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    except (PySparkException, Py4JJavaError) as error:
        text = redact_secrets(str(error), source.model_dump())
        if isinstance(error, PythonException) and (cause := re.search("InputError: (.*)", text)):
            raise InputError(cause[1]) from None
        if isinstance(error, PythonException) or re.search(
            "OutOfMemory|Python worker|Cannot run program|No space", text
        ):
            raise RuntimeError(text) from None
        message = re.sub(r"^An error occurred while calling \S+\s+: ", "", text.strip())
        causes = re.findall("^Caused by: (.*)", text, re.MULTILINE)
        lines = [message.partition("\n")[0], *causes[-1:]]
        reason = " ".join(dict.fromkeys(_ERROR_BOILERPLATE.sub("", line).strip() for line in lines))
        raise InputError(f"Cannot {action or 'read ' + source.label}: {reason[:600]}") from None
    finally:
        logging.disable(previous_level)


def can_read_byte_ranges(spark: SparkSession, files: Iterable[SourceFile]) -> bool:
    """Whether tasks can open `files` directly, instead of through Spark's reader."""
    is_seekable = all(_UNCOMPRESSED_LOCAL_URI.fullmatch(file.uri) for file in files)
    return is_seekable and can_open_local_files(spark)


def get_reader_options(source: Source) -> dict[str, str]:
    options = {name: str(value) for name, value in source.options.items()}
    if (source.format or "").lower() == "jdbc" and "fetchsize" not in map(str.lower, options):
        options["fetchsize"] = str(_JDBC_FETCH_SIZE)
    return options


def load_dataframes(
    spark: SparkSession, source: Source, groups: Sequence[FileGroup]
) -> list[DataFrame]:
    """One DataFrame for each of `groups`, or one for `source` if it has no file groups."""
    options = get_reader_options(source)
    if groups:
        if groups[0].format == "json" and source.encoding != "utf-8":
            charset = source.encoding.replace("iso8", "iso-8")
            options = {"encoding": charset, "lineSep": "\n"} | options
        return [
            _restore_timestamps(
                load_files(spark, group.format, group.files, group.options | options), group
            )
            for group in groups
        ]
    if source.table:
        return [spark.read.options(**options).table(source.table)]
    path = source.path and resolve_uri(source.path)
    return [spark.read.format(source.format or "").options(**options).load(path)]


def _restore_timestamps(dataframe: DataFrame, group: FileGroup) -> DataFrame:
    """Spark reads parquet's nanosecond timestamps as integers, which no date compares with."""
    from pyspark.sql import functions

    for field in group.parquet_schema or ():
        is_nanoseconds = pa.types.is_timestamp(field.type) and field.type.unit == "ns"
        if is_nanoseconds and dict(dataframe.dtypes).get(field.name) == "bigint":
            timestamp = f"timestamp_micros({quote_identifier(field.name)} div 1000)"
            dataframe = dataframe.withColumn(field.name, functions.expr(timestamp))
    return dataframe


def load_files(
    spark: SparkSession, file_format: str, files: Sequence[SourceFile], options: Mapping[str, str]
) -> DataFrame:
    reader = spark.read.format(file_format).options(**options)
    if any(":" in file.path for file in files):
        reader = reader.options(**_NO_CHECKSUM_OPTIONS)
    if files[0].partition_columns:
        reader = reader.option("basePath", files[0].base_uri)
    previous_threshold = spark.conf.get(_LISTING_THRESHOLD)
    spark.conf.set(_LISTING_THRESHOLD, "2000")
    try:
        return reader.load([escape_glob(file.uri) for file in files])
    finally:
        spark.conf.set(_LISTING_THRESHOLD, previous_threshold or "32")


def union_dataframes(dataframes: Iterable[DataFrame]) -> DataFrame:
    """The union by column name, with null for a missing column."""
    return reduce(lambda left, right: left.unionByName(right, allowMissingColumns=True), dataframes)


def format_file_column(table: pa.Table) -> pa.Table:
    """Replace the URIs in FILE, if `table` has it, with decoded and redacted paths."""
    if FILE not in table.column_names:
        return table
    uris = pc.unique(table[FILE])
    paths = [unquote(redact_location(re.sub("^file:/+", "/", uri))) for uri in uris.to_pylist()]
    column = pa.array(paths, pa.string()).take(pc.index_in(table[FILE], uris))
    return table.set_column(table.column_names.index(FILE), FILE, column)

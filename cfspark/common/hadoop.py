"""Hadoop's file systems as a `pyarrow.fs` file system, through Spark's JVM on the driver.

The driver then uses the same endpoints, credentials and jars as Spark's readers and writers.
"""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import fs

_CONF_VARIABLES = ("HADOOP_CONF_DIR", "YARN_CONF_DIR", "SPARK_CONF_DIR", "PYSPARK_GATEWAY_PORT")
_CONF_FILES = ("spark-defaults.conf", "spark-env.sh", "core-site.xml")
_HADOOP_PREFIX = "spark.hadoop."
# Bytes cross the gateway as base64 text, which is held whole on both sides.
_MAX_TRANSFER_BYTES = 4 << 20


@dataclass
class _Launcher:
    """How a command starts Spark's JVM, if it needs a file system before its session exists."""

    spark_settings: Mapping[str, str] = field(default_factory=dict)
    start_jvm: Callable[[], object] | None = None


_launcher = _Launcher()


class Hadoop(NamedTuple):
    jvm: Any
    configuration: Any

    def create_path(self, uri: str) -> Any:
        return self.jvm.org.apache.hadoop.fs.Path(uri)

    def qualify_path(self, path: str) -> str:
        """`path`, which has no scheme, on `fs.defaultFS` and under its working directory."""
        with translate_java_errors(path):
            filesystem = self.jvm.org.apache.hadoop.fs.FileSystem.get(self.configuration)
            return str(filesystem.makeQualified(self.create_path(path)).toString())

    def has_settings_for(self, scheme: str) -> bool:
        """Whether the user has configured the store, so that no other client may stand in."""
        prefix = f"{_HADOOP_PREFIX}fs.{scheme}."
        has_property = any(key.startswith(prefix) for key in _launcher.spark_settings)
        return has_property or bool(self.configuration.get(f"fs.{scheme}.endpoint"))

    def supports_scheme(self, scheme: str) -> bool:
        from py4j.protocol import Py4JJavaError  # type: ignore[import-untyped]

        try:
            self.jvm.org.apache.hadoop.fs.FileSystem.getFileSystemClass(scheme, self.configuration)
        except Py4JJavaError:
            return False
        return True


def register_launcher(
    spark_settings: Mapping[str, str], start_jvm: Callable[[], object] | None
) -> None:
    _launcher.spark_settings, _launcher.start_jvm = spark_settings, start_jvm


def is_hadoop_configured() -> bool:
    """Whether anything can have set `fs.defaultFS`. Starts no JVM."""
    spark_home = os.environ.get("SPARK_HOME")
    return bool(
        _get_running_jvm() is not None
        or any(map(os.environ.get, _CONF_VARIABLES))
        or any(key.startswith(_HADOOP_PREFIX) for key in _launcher.spark_settings)
        or (spark_home and any(Path(spark_home, "conf", name).exists() for name in _CONF_FILES))
    )


def connect_hadoop() -> Hadoop | None:
    """Hadoop as Spark configures it, or None if there is no JVM, as in a Spark Connect client."""
    if _get_running_jvm() is None and _launcher.start_jvm:
        _launcher.start_jvm()
    if (jvm := _get_running_jvm()) is None:
        return None
    from pyspark.sql import SparkSession

    session: Any = SparkSession._instantiatedSession
    if session and session._sc._jsc:
        return Hadoop(jvm, session._jsparkSession.sessionState().newHadoopConf())
    spark_conf = jvm.org.apache.spark.SparkConf()
    for key, value in _launcher.spark_settings.items():
        spark_conf.set(key, value)
    utilities = jvm.org.apache.spark.deploy.SparkHadoopUtil.get()
    return Hadoop(jvm, utilities.newConfiguration(spark_conf))


def _get_running_jvm() -> Any:
    """Importing PySpark is slow, and no JVM runs unless it is imported."""
    # A Connect-only installation has no SparkContext.
    return getattr(getattr(sys.modules.get("pyspark"), "SparkContext", None), "_jvm", None)


@contextmanager
def translate_java_errors(path: str) -> Iterator[None]:
    """Only Java's `FileNotFoundException` becomes `FileNotFoundError`."""
    from py4j.protocol import Py4JJavaError
    from pyspark.errors import PySparkException

    try:
        yield
    except Py4JJavaError as error:
        description = error.java_exception.toString().partition("\n")[0]
        is_missing = description.startswith("java.io.FileNotFoundException")
        raise (FileNotFoundError if is_missing else OSError)(f"{path}: {description}") from None
    except PySparkException as error:
        raise OSError(f"{path}: {error}") from None


class HadoopHandler(fs.FileSystemHandler):
    """The file system at `root_uri`, a scheme and an authority. Paths are absolute and literal."""

    def __init__(self, hadoop: Hadoop, root_uri: str) -> None:
        self._hadoop, self._root_uri = hadoop, root_uri
        with translate_java_errors(root_uri):
            self._filesystem = self._create_path("/").getFileSystem(hadoop.configuration)

    def _create_path(self, path: str) -> Any:
        return self._hadoop.create_path(self._root_uri + (path or "/"))

    def get_type_name(self) -> str:
        return "hadoop"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        infos = []
        for path in paths:
            try:
                with translate_java_errors(path):
                    infos.append(_to_info(self._filesystem.getFileStatus(self._create_path(path))))
            except FileNotFoundError:
                infos.append(fs.FileInfo(path, fs.FileType.NotFound))
        return infos

    def get_file_info_selector(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        directory = self._create_path(selector.base_dir)
        try:
            with translate_java_errors(selector.base_dir):
                if not selector.recursive:
                    return [_to_info(status) for status in self._filesystem.listStatus(directory)]
                # An object store answers this with one listing, not one for each directory.
                statuses, infos = self._filesystem.listFiles(directory, True), []
                while statuses.hasNext():
                    infos.append(_to_info(statuses.next()))
        except FileNotFoundError as error:
            if self.get_file_info([selector.base_dir])[0].type != fs.FileType.NotFound:
                raise OSError(f"A directory was removed while it was listed: {error}") from None
            if selector.allow_not_found:
                return []
            raise
        parents = {str(parent) for info in infos for parent in PurePosixPath(info.path).parents}
        base_length = len(selector.base_dir.rstrip("/")) + 1
        subdirectories = sorted(parent for parent in parents if len(parent) > base_length)
        return infos + [fs.FileInfo(path, fs.FileType.Directory) for path in subdirectories]

    def create_dir(self, path: str, recursive: bool) -> None:
        with translate_java_errors(path):
            if not self._filesystem.mkdirs(self._create_path(path)):
                raise OSError(f"Cannot create the directory {path}")

    def delete_dir(self, path: str) -> None:
        java_path = self._create_path(path)
        with translate_java_errors(path):
            if not self._filesystem.delete(java_path, True) and self._filesystem.exists(java_path):
                raise OSError(f"Cannot delete {path}")

    delete_file = delete_dir

    def move(self, source: str, destination: str) -> None:
        """Replaces `destination`, atomically on HDFS."""
        source_path, destination_path = map(self._create_path, (source, destination))
        package = self._hadoop.jvm.org.apache
        with translate_java_errors(destination):
            if self._filesystem.rename(source_path, destination_path):
                return
            # `FileSystem.rename` does not overwrite, and `FileContext` lacks some file systems.
            uri, configuration = self._filesystem.getUri(), self._hadoop.configuration
            if configuration.get(f"fs.AbstractFileSystem.{uri.getScheme()}.impl"):
                options = getattr(package.hadoop.fs, "Options$Rename")
                overwrite = sys.modules["pyspark"].SparkContext._gateway.new_array(options, 1)
                overwrite[0] = options.OVERWRITE
                context = package.hadoop.fs.FileContext.getFileContext(uri, configuration)
                context.rename(source_path, destination_path, overwrite)
                return
            if self._filesystem.exists(source_path):
                self._filesystem.delete(destination_path, False)
            if not self._filesystem.rename(source_path, destination_path):
                raise OSError(f"Cannot rename {source} to {destination}")

    def open_input_file(self, path: str) -> pa.NativeFile:
        with translate_java_errors(path):
            size = self._filesystem.getFileStatus(self._create_path(path)).getLen()
            stream = self._filesystem.open(self._create_path(path))
        return pa.PythonFile(_InputStream(stream, path, size), mode="r")

    def open_input_stream(self, path: str) -> pa.NativeFile:
        return self.open_input_file(path)

    def open_output_stream(self, path: str, metadata: object) -> pa.NativeFile:
        with translate_java_errors(path):
            stream = self._filesystem.create(self._create_path(path), True)
        return pa.PythonFile(_OutputStream(stream, path), mode="w")

    def _reject_operation(self, *_arguments: object, **_keywords: object) -> None:
        raise NotImplementedError("cfspark neither copies, appends nor empties a directory.")

    copy_file = open_append_stream = _reject_operation
    delete_dir_contents = delete_root_dir_contents = _reject_operation


def _to_info(status: Any) -> fs.FileInfo:
    path = status.getPath().toUri().getPath()
    if status.isDirectory():
        return fs.FileInfo(path, fs.FileType.Directory)
    return fs.FileInfo(path, fs.FileType.File, size=status.getLen())


class _JavaStream(io.IOBase):
    def __init__(self, stream: Any, path: str) -> None:
        self._stream, self._path, self._position = stream, path, 0

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        if not self.closed:
            super().close()
            with translate_java_errors(self._path):
                self._stream.close()


class _InputStream(_JavaStream):
    def __init__(self, stream: Any, path: str, size: int) -> None:
        super().__init__(stream, path)
        self._size = size

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop, chunks = self._size if size < 0 else min(self._position + size, self._size), []
        with translate_java_errors(self._path):
            while self._position < stop:
                self._stream.seek(self._position)
                chunk = self._stream.readNBytes(min(stop - self._position, _MAX_TRANSFER_BYTES))
                if not chunk:
                    raise OSError(f"{self._path} ended at byte {self._position} of {self._size}")
                chunks.append(chunk)
                self._position += len(chunk)
        return b"".join(chunks)


class _OutputStream(_JavaStream):
    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        content = bytes(data)
        with translate_java_errors(self._path):
            self._stream.write(content)
        self._position += len(content)
        return len(content)

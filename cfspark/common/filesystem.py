"""File access on the driver. A path means what it means to Spark, and needs no other settings."""

import re
import secrets
from pathlib import Path
from urllib.parse import quote

from pyarrow import fs

from cfspark.common.errors import InputError
from cfspark.common.hadoop import (
    HadoopHandler,
    connect_hadoop,
    is_hadoop_configured,
)

# A write appears whole on these, and a rename is a copy.
_OBJECT_STORE_URI = re.compile(r"(s3[an]?|gs):")


def resolve_uri(path: str) -> str:
    """`path` as a URI. Without a scheme it is on Hadoop's `fs.defaultFS`, by default local."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", path):
        return path.rstrip("/")
    hadoop = connect_hadoop() if is_hadoop_configured() else None
    if hadoop and not hadoop.configuration.get("fs.defaultFS", "file:").startswith("file:"):
        try:
            return hadoop.qualify_path(path).rstrip("/")
        except OSError as error:
            raise InputError(f"Cannot reach fs.defaultFS for {error}") from error
    return resolve_local_uri(path)


def resolve_local_uri(path: str) -> str:
    return f"file:{Path(path).expanduser().resolve()}"


def escape_glob(uri: str) -> str:
    r"""Escape `uri` for Spark's readers, which expand every path as a glob pattern.

    >>> print(escape_glob("file:/out {a} [b]"))
    file:/out \{a\} \[b\]
    """
    return re.sub(r"[][{}*?\\]", r"\\\g<0>", uri)


def resolve_filesystem(path: str) -> tuple[fs.FileSystem, str]:
    """Return the file system of `path`, and the path within that file system."""
    uri = resolve_uri(path)
    if uri.startswith("file:"):
        return fs.LocalFileSystem(), re.sub(r"^file:/+", "/", uri)
    root_uri, inner_path = re.findall(r"^([^:]+:(?://[^/]*)?)(.*)", uri, re.DOTALL)[0]
    scheme = uri.partition(":")[0]
    try:
        hadoop = connect_hadoop()
        if hadoop and hadoop.supports_scheme(scheme):
            return fs.PyFileSystem(HadoopHandler(hadoop, root_uri)), inner_path
        if hadoop and hadoop.has_settings_for(scheme):
            raise OSError(f'Spark has no file system for "{scheme}". Add its jars to spark.jars.')
        # A Connect client has no JVM. Hadoop takes a path literally, whereas Arrow decodes it.
        return fs.FileSystem.from_uri(re.sub(r"^s3[an]:", "s3:", root_uri) + quote(inner_path))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach {path}: {error}") from error


def read_text(path: str) -> str | None:
    filesystem, file_path = resolve_filesystem(path)
    try:
        with filesystem.open_input_stream(file_path, compression=None) as stream:
            return stream.read().decode()
    except (FileNotFoundError, NotADirectoryError):
        return None


def write_atomically(path: str, content: bytes) -> None:
    """Replace a small file atomically: a reader sees either the old content or the new."""
    filesystem, file_path = resolve_filesystem(path)
    is_object_store = filesystem.type_name == "abfs" or _OBJECT_STORE_URI.match(resolve_uri(path))
    directory, name = file_path.rsplit("/", 1)
    temporary_path = file_path if is_object_store else f"{directory}/.{name}.{secrets.token_hex(4)}"
    with filesystem.open_output_stream(temporary_path, compression=None) as stream:
        stream.write(content)
    if not is_object_store:
        filesystem.move(temporary_path, file_path)

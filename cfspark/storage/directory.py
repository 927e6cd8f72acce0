"""Output directories. A job writes only to its own run directory, and the manifest last."""

from __future__ import annotations

import json
import re
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileSelector, FileType
from pydantic import Field

from cfspark.common.errors import InputError
from cfspark.common.filesystem import read_text, resolve_filesystem, resolve_uri, write_atomically
from cfspark.common.settings import Settings

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
RUNNING = "_RUNNING"
"""Exists in a run directory until its job finishes. A job that loses this file fails."""
MODEL_METADATA, INTERACTIONS, BLOCKED = "models.json", "interactions", "blocked"
RUN_ID = re.compile(r"\d{8}T\d{6}\.\d{3}Z-[0-9a-f]{6}")


class DamagedFileError(InputError):
    """A file of a run is missing or cannot be parsed."""


class OutputSettings(Settings):
    path: str = "out"
    """The directory that holds `LATEST` and the runs: a local path, or hdfs://, s3a:// or gs://."""
    keep: int | None = Field(None, ge=1)
    """After publishing, remove all but this many runs. By default all are kept."""


@dataclass(frozen=True)
class Directory:
    """A directory that both Spark and the driver read and write."""

    uri: str

    def __truediv__(self, name: str) -> Directory:
        return Directory(f"{self.uri}/{name}")

    def __str__(self) -> str:
        return self.uri.removeprefix("file:")

    @property
    def name(self) -> str:
        return self.uri.rsplit("/", 1)[-1]

    def is_present(self) -> bool:
        filesystem, path = resolve_filesystem(self.uri)
        return filesystem.get_file_info(path).type != FileType.NotFound

    def list_names(self) -> list[str]:
        filesystem, path = resolve_filesystem(self.uri)
        entries = filesystem.get_file_info(FileSelector(path, allow_not_found=True))
        return sorted(entry.base_name for entry in entries)

    def create_directory(self) -> None:
        filesystem, path = resolve_filesystem(self.uri)
        filesystem.create_dir(path)

    def remove_directory(self) -> None:
        filesystem, path = resolve_filesystem(self.uri)
        if self.is_present():
            filesystem.delete_dir(path)

    def remove_file(self, name: str) -> None:
        filesystem, path = resolve_filesystem(self.uri)
        if (self / name).is_present():
            filesystem.delete_file(f"{path}/{name}")

    def read_text(self, name: str) -> str | None:
        return read_text(f"{self.uri}/{name}")

    def write_text(self, name: str, text: str) -> None:
        write_atomically(f"{self.uri}/{name}", text.encode())

    def read_json(self, name: str) -> dict[str, Any] | None:
        """None if the file is absent. Its `format_version` must be at most `FORMAT_VERSION`."""
        try:
            if (text := self.read_text(name)) is None:
                return None
            content = json.loads(text)
            version = int(content["format_version"])
        except InputError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            message = f"{self}/{name} is damaged, or cfspark did not write it."
            raise DamagedFileError(message) from error
        if version > FORMAT_VERSION:
            raise InputError(f"{self} has format version {version}. Upgrade cfspark to read it.")
        return content

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        versioned = {"format_version": FORMAT_VERSION, **content}
        self.write_text(name, json.dumps(versioned, indent=2, allow_nan=False) + "\n")

    def write_table(self, table: pa.Table) -> None:
        """Write from the driver. Only for a table whose size does not grow with the input."""
        self.create_directory()
        filesystem, path = resolve_filesystem(self.uri)
        pq.write_table(table, f"{path}/part-00000.parquet", filesystem=filesystem)


def resolve_directory(path: str) -> Directory:
    return Directory(resolve_uri(path))


def create_run_directory(root: Directory) -> Directory:
    """Run ids sort by their start time."""
    now = datetime.now(UTC)
    run_id = f"{now:%Y%m%dT%H%M%S}.{now.microsecond // 1000:03}Z-{secrets.token_hex(3)}"
    run_directory = root / "runs" / run_id
    try:
        run_directory.create_directory()
    except OSError as error:
        raise InputError(f"Cannot write to {root}: {error}") from error
    return run_directory


def list_run_directories(root: Directory) -> list[Directory]:
    """Oldest first, including incomplete runs. Names that are not run ids are ignored."""
    return [root / "runs" / name for name in (root / "runs").list_names() if RUN_ID.fullmatch(name)]

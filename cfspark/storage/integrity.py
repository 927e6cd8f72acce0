"""Detection of missing and truncated files in a run, from parquet footers and without Spark."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileSelector

from cfspark.common.filesystem import resolve_filesystem
from cfspark.storage.directory import INTERACTIONS, MODEL_METADATA, DamagedFileError, Directory
from cfspark.storage.manifest import Manifest


def list_parquet_files(directory: Directory) -> list[str]:
    """Paths relative to `directory`, without those under a hidden or scratch name."""
    filesystem, root = resolve_filesystem(directory.uri)
    entries = filesystem.get_file_info(FileSelector(root, allow_not_found=True, recursive=True))
    paths = [entry.path.removeprefix(root) for entry in entries if entry.extension == "parquet"]
    return sorted(path[1:] for path in paths if "/_" not in path and "/." not in path)


def read_footers(directory: Directory) -> dict[str, pq.FileMetaData]:
    """The footer of each parquet file under `directory`, by relative path."""
    filesystem, root = resolve_filesystem(directory.uri)

    def read_footer(path: str) -> pq.FileMetaData:
        try:
            with filesystem.open_input_file(f"{root}/{path}") as stream:
                return pq.read_metadata(stream)
        except (OSError, pa.ArrowException) as error:
            raise DamagedFileError(f"{directory}/{path} is truncated or unreadable.") from error

    paths = list_parquet_files(directory)
    with ThreadPoolExecutor() as pool:
        return dict(zip(paths, pool.map(read_footer, paths), strict=True))


def compute_null_fraction(table: Directory, column: str) -> float:
    """The fraction of the rows of `table` in which `column` is null, from its footers."""
    footers = read_footers(table).values()
    null_count = sum(
        footer.row_group(group).column(footer.schema.names.index(column)).statistics.null_count
        for footer in footers
        for group in range(footer.num_row_groups)
    )
    return null_count / max(sum(footer.num_rows for footer in footers), 1)


def find_damage(run: Directory, manifest: Manifest) -> str | None:
    """A message that names a missing or unreadable file of `run`, or None if it is complete."""
    tables = [
        f"recommendations/model={name}" for name in manifest.models if manifest.is_publishable
    ]
    try:
        paths = list(read_footers(run))
        if tables and (run / "models").read_json(MODEL_METADATA) is None:
            return f"{run}/models/{MODEL_METADATA} is missing."
    except DamagedFileError as error:
        return str(error)
    if tables:
        tables += [f"models/{name}" for name in ("users", "items", INTERACTIONS)]
    for table in tables:
        if not any(path.startswith(f"{table}/") for path in paths):
            return f"{run}/{table} has no parquet file."
    if len(paths) < (expected_count := manifest.parquet_file_count):
        return f"{run} has {len(paths):,} of its {expected_count:,} parquet files."
    return None

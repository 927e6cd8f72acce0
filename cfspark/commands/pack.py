"""`cfspark pack`: cfspark, its dependencies and its compiled kernels, as one archive.

General packers do not fit. venv-pack2 and conda-pack copy a whole environment, PySpark's jars
included, and refuse an editable install; a packed venv also needs its interpreter at one absolute
path. A PEX installs itself into a writable directory on each machine before it starts.
"""

import gzip
import io
import sys
import tarfile
from collections.abc import Mapping
from pathlib import Path

from cfspark.commands.installed_files import PACKAGE_DIRECTORY, list_installed_files
from cfspark.common.errors import InputError
from cfspark.kernels.code_cache import PACKED_DIRECTORY, list_cached_kernels

_KERNEL_DIRECTORY = PACKED_DIRECTORY.relative_to(PACKAGE_DIRECTORY.parent).as_posix()
_LAUNCHER = f"""#!/bin/sh
root="$(cd "$(dirname "$0")" && pwd)"
PYTHONPATH="$root${{PYTHONPATH:+:$PYTHONPATH}}" exec python3.{sys.version_info.minor} "$@"
"""


def pack_environment(archive: Path) -> None:
    """Archive the installed versions, so that the driver and the executors run the same code."""
    # From other archive formats, Spark extracts the launcher without its execute permission.
    if not archive.name.endswith(".tar.gz"):
        raise InputError(f"The name of {archive} must end in .tar.gz.")
    kernels = {f"{_KERNEL_DIRECTORY}/{path.name}": path for path in list_cached_kernels()}
    files = list_installed_files() | kernels
    temporary_path = archive.with_name(f".{archive.name}")
    try:
        try:
            _write_archive(temporary_path, files)
            temporary_path.replace(archive)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {archive}: {error}") from error
    advice = "" if kernels else " To include them, run `cfspark demo` first."
    print(f"Packed {len(kernels)} compiled kernels.{advice}", file=sys.stderr)
    print(f"--archives {archive}#env --conf spark.pyspark.python=./env/python")


def _write_archive(path: Path, files: Mapping[str, Path]) -> None:
    """Entries have one owner and fixed modes, so that any user can read and no other can write."""
    with (
        gzip.GzipFile(path, "wb", compresslevel=1) as stream,
        tarfile.open(fileobj=stream, mode="w", copybufsize=1 << 20) as tar,  # type: ignore[call-overload]
    ):
        directory = tarfile.TarInfo(_KERNEL_DIRECTORY)
        directory.type, directory.mode = tarfile.DIRTYPE, 0o755
        tar.addfile(directory)
        for name, source_path in files.items():
            entry, status = tarfile.TarInfo(name), source_path.stat()
            # Bytecode is valid only while its source keeps this mtime.
            entry.size, entry.mtime = status.st_size, int(status.st_mtime)
            entry.mode = 0o755 if status.st_mode & 0o100 else 0o644
            with source_path.open("rb") as file:
                tar.addfile(entry, file)
        launcher = tarfile.TarInfo("python")
        launcher.size, launcher.mode = len(_LAUNCHER), 0o755
        tar.addfile(launcher, io.BytesIO(_LAUNCHER.encode()))

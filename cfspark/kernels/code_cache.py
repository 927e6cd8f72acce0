"""Compiled kernels on disk, keyed by content, so that the source's path and mtime do not matter.

Numba's own cache numbers its files through a shared index, so two workers that compile different
signatures can claim the same file. Here each entry is one file, which is renamed into place.
"""

import hashlib
import pickle
import sys
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba import types
from numba.core import serialize, sigutils
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from cfspark.common.cache_directory import WRITABLE_BY_OTHERS, get_cache_directory

# The read-only entries that `cfspark pack` adds to the package.
PACKED_DIRECTORY = Path(__file__).with_name("compiled")
_SUFFIX = ".kernel"
_VERSIONS = (
    sys.implementation.cache_tag,
    *(package.__version__ for package in (llvmlite, numba, np)),
)


class KernelCache(NullCache):
    """The cache of one Numba dispatcher. `source_digest` identifies the code that it compiles."""

    def __init__(self, source_digest: str) -> None:
        self._source_digest = source_digest

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """The compiled kernel for `signature` and this CPU, or None."""
        target_context.refresh()
        name = self._get_entry_name(signature, target_context.codegen())
        for directory in _list_readable_directories():
            try:
                data = zlib.decompress((directory / name).read_bytes())
            except (OSError, zlib.error):
                continue
            return CompileResult._rebuild(target_context, *pickle.loads(data))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        """Store `result`. A full or read-only disk costs only another compilation."""
        directory = _get_writable_directory()
        # Dynamic globals are addresses in this process.
        if directory is None or result.library.has_dynamic_globals:
            return
        temporary_path = directory / f"{uuid.uuid4().hex}.tmp"
        with suppress(OSError):
            try:
                temporary_path.touch(mode=0o600)
                temporary_path.write_bytes(zlib.compress(serialize.dumps(result._reduce())))
                temporary_path.replace(directory / self._get_entry_name(signature, result.codegen))
            finally:
                temporary_path.unlink(missing_ok=True)

    def _get_entry_name(self, signature: Any, codegen: Any) -> str:
        argument_types, _ = sigutils.normalize_signature(signature)
        arguments = [_describe_type(argument_type) for argument_type in argument_types]
        # `magic_tuple` is the target triple, and the CPU's name and features.
        target = codegen.magic_tuple(), bool(numba.config.BOUNDSCHECK)
        key = repr((_VERSIONS, self._source_digest, arguments, target))
        return hashlib.sha256(key.encode()).hexdigest()[:32] + _SUFFIX


def list_cached_kernels() -> list[Path]:
    """The entries that this machine has for the installed versions of Python and Numba."""
    directories = _list_readable_directories()
    return [path for directory in directories for path in sorted(directory.glob(f"*{_SUFFIX}"))]


def _get_writable_directory() -> Path | None:
    return get_cache_directory(repr(_VERSIONS).encode())


def _list_readable_directories() -> list[Path]:
    directories = [PACKED_DIRECTORY] if _is_packed_directory_trusted() else []
    return [*directories, *filter(None, [_get_writable_directory()])]


def _is_packed_directory_trusted() -> bool:
    """Whether only the owner of this module, whose code runs anyway, can write the entries."""
    try:
        status, module_status = PACKED_DIRECTORY.stat(), Path(__file__).stat()
    except OSError:
        return False
    return status.st_uid == module_status.st_uid and not status.st_mode & WRITABLE_BY_OTHERS


def _describe_type(numba_type: Any) -> object:
    """Numba's name for a named tuple omits the field names, which determine the offsets."""
    if not isinstance(numba_type, types.BaseTuple):
        return str(numba_type)
    members = [_describe_type(member) for member in numba_type.types]
    if isinstance(numba_type, types.BaseNamedTuple):
        record_type = numba_type.instance_class
        return record_type.__module__, record_type.__qualname__, numba_type.fields, members
    return members

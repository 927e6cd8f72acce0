"""The per-user cache of compiled code. It is safe to delete.

Its files are executed, so a directory that another user could write or replace is never used.
"""

import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH
_SEARCHABLE_BY_OTHERS = stat.S_IXGRP | stat.S_IXOTH


def get_cache_directory(key: bytes) -> Path | None:
    """Create and return a private, writable directory for `key`, or None if there can be none."""
    get_roots: list[Callable[[], Path]] = [_get_home_cache_root, _get_temporary_cache_root]
    for get_root in get_roots:
        with suppress(OSError, RuntimeError):
            root = get_root().resolve()
            directory = root / hashlib.sha256(key).hexdigest()[:16]
            for path in (root.parent, root, directory):
                path.mkdir(mode=0o700, parents=True, exist_ok=True)
            directory = directory.resolve()
            if _is_private(directory) and os.access(directory, os.W_OK):
                return directory
    return None


def _get_home_cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cfspark")


def _get_temporary_cache_root() -> Path:
    """For containers without a writable home. On YARN, it outlives the application."""
    return Path(tempfile.gettempdir(), f"cfspark-cache-{os.geteuid()}")


def _is_private(directory: Path) -> bool:
    """Whether only this user and root can write `directory`, or rename one of its ancestors."""
    for path in [*reversed(directory.parents), directory]:
        status = path.lstat()
        # In a sticky directory, such as /tmp, only an entry's owner can rename it.
        is_sticky_ancestor = path != directory and status.st_mode & stat.S_ISVTX
        is_shared = status.st_mode & WRITABLE_BY_OTHERS and not is_sticky_ancestor
        if is_shared or status.st_uid not in (0, os.geteuid()):
            return False
        if not status.st_mode & (_SEARCHABLE_BY_OTHERS | WRITABLE_BY_OTHERS):
            break  # No other user can reach the paths below.
    return True

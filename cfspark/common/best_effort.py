"""Steps whose failure must not change the exit code, because the run's outcome is already final."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cfspark.common.progress import Progress


@contextmanager
def warn_on_failure(action: str) -> Iterator[None]:
    """Report any failure as a warning. A closed pipe and SIGTERM arrive as `SystemExit`."""
    try:
        yield
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        print_warning(f"Warning: could not {action}: {type(error).__name__}: {error}")


def print_warning(message: str) -> None:
    """Print `message` on standard error. Never raises, even if that stream is closed."""
    with suppress(Exception, SystemExit):
        Progress().add_note(message)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (OSError, ValueError, AttributeError):
            # Python exits with code 120 if buffered output cannot be flushed at shutdown.
            with suppress(Exception), Path(os.devnull).open("w") as null_device:
                os.dup2(null_device.fileno(), stream.fileno())

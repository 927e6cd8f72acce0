"""Progress reporting: log records under the "cfspark" logger, and their console output."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

from rich.console import Console
from rich.text import Text

_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_INDENT = " " * 10

_logger = logging.getLogger("cfspark.progress")
# Without a handler, `logging` would print warnings for applications that did not configure it.
logging.getLogger("cfspark").addHandler(logging.NullHandler())


def escape_control_characters(text: object) -> str:
    r"""Escape the control characters in `text`, so that input data cannot control a terminal.

    >>> escape_control_characters("a\x1b[31mb")
    'a\\x1b[31mb'
    """
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(text))


def create_console(stderr: bool = False) -> Console:
    """Create a console without markup. It wraps lines only when it writes to a terminal."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    return console


class _ConsoleHandler(logging.Handler):
    """Prints a step after its duration, and other records indented. Write errors propagate."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        attributes = vars(record)
        if "step_name" in attributes:
            duration = f"{attributes['step_seconds']:6.1f} s  "
            self.console.print(Text.assemble((duration, "dim"), attributes["step_name"]))
            return
        style = "yellow" if record.levelno >= logging.WARNING else "dim"
        for line in record.getMessage().split("\n"):
            self.console.print(_INDENT + line, style=style, soft_wrap=True)


@dataclass
class Progress:
    """Logs steps, notes and messages, and retains durations and notes for the manifest."""

    console: Console | None = field(default_factory=lambda: create_console(stderr=True))
    """Receives every record, regardless of the logging configuration. None prints nothing."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The total duration of each step, by name."""
    notes: list[str] = field(default_factory=list)
    step_context: Callable[[str], AbstractContextManager[object]] = nullcontext
    """Entered with the name of each step, for the duration of the step."""

    @classmethod
    def create_silent(cls) -> Progress:
        """Create an instance that logs but does not print."""
        return cls(console=None)

    @contextmanager
    def time_step(self, name: str) -> Iterator[None]:
        """Time the body, and log it at INFO with the attributes `step_name` and `step_seconds`."""
        label, start = escape_control_characters(name), time.monotonic()
        spinner = self.console.status(Text(label)) if self.console else nullcontext()
        with spinner, self.step_context(name):
            yield
        elapsed = time.monotonic() - start
        self.seconds[name] = round(self.seconds.get(name, 0) + elapsed, 3)
        attributes = {"step_name": label, "step_seconds": elapsed}
        self._emit_record(logging.INFO, f"{label}: {elapsed:.1f} s", attributes)

    def add_note(self, *notes: str) -> None:
        """Retain each note that is not a duplicate, and log it at WARNING."""
        for note in notes:
            if note not in self.notes:
                self.notes.append(note)
                self._emit_record(logging.WARNING, note)

    def print_message(self, text: str) -> None:
        """Log `text` at INFO, without retaining it."""
        self._emit_record(logging.INFO, text)

    def _emit_record(
        self, level: int, text: str, attributes: dict[str, object] | None = None
    ) -> None:
        message = "\n".join(map(escape_control_characters, text.split("\n")))
        record = _logger.makeRecord(
            _logger.name, level, __file__, 0, message, (), None, extra=attributes
        )
        if _logger.isEnabledFor(level):
            _logger.handle(record)
        # Not attached to the logger, which is global: a silent instance must remain silent.
        if self.console:
            _ConsoleHandler(self.console).handle(record)

"""Progress is logged under "cfspark", and printed only by an instance that has a console."""

import logging
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

from cfspark.common.progress import Progress
from tests.command import ROOT


def report_progress(progress):
    with progress.time_step("Fit als"):
        progress.add_note("50% of rows\nare duplicates", "50% of rows\nare duplicates")
        progress.print_message("Item \x1b[31m")


@pytest.mark.parametrize("create_progress", [Progress, Progress.create_silent])
def test_steps_and_messages_are_logged_at_info_and_notes_at_warning(caplog, create_progress):
    progress = create_progress()
    with caplog.at_level(logging.INFO, "cfspark"):
        report_progress(progress)
    note, message, step = caplog.records
    assert (note.levelname, note.message) == ("WARNING", "50% of rows\nare duplicates")
    assert (message.levelname, message.message) == ("INFO", "Item \\x1b[31m")
    assert (step.levelname, step.step_name) == ("INFO", "Fit als")
    assert re.fullmatch(r"Fit als: \d+\.\d s", step.message)
    assert progress.seconds == {"Fit als": round(step.step_seconds, 3)}
    assert progress.notes == ["50% of rows\nare duplicates"]


def test_console_output_is_independent_of_the_log_level(capsys, caplog):
    caplog.set_level(logging.ERROR, "cfspark")
    report_progress(Progress())
    report_progress(Progress.create_silent())
    output = capsys.readouterr()
    *messages, step = output.err.splitlines()
    assert messages == [
        "          50% of rows",
        "          are duplicates",
        "          Item \\x1b[31m",
    ]
    assert re.fullmatch(r" +\d+\.\d s  Fit als", step)
    assert (output.out, caplog.records) == ("", [])


def test_silent_progress_prints_only_after_logging_is_configured():
    # A new process, because pytest installs handlers on the root logger.
    script = """
import logging
from cfspark.common.progress import Progress
Progress.create_silent().add_note("before")
logging.basicConfig()
Progress.create_silent().add_note("after")
"""
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=ROOT, stderr=subprocess.STDOUT, text=True
    )
    assert output == "WARNING:cfspark.progress:after\n"


def test_step_context_encloses_the_step_and_exits_on_failure():
    events = []

    @contextmanager
    def record_step(name):
        events.append(f"enter {name}")
        try:
            yield
        finally:
            events.append(f"exit {name}")

    progress = Progress.create_silent()
    progress.step_context = record_step
    with pytest.raises(ZeroDivisionError), progress.time_step("Read"):
        events.append("body")
        raise ZeroDivisionError
    assert events == ["enter Read", "body", "exit Read"]
    assert progress.seconds == {}

"""Random text never crashes detection or parsing. `CFSPARK_FUZZ_SECONDS` lengthens the search."""

import itertools
import os
import random
import time
from contextlib import suppress

import pyarrow as pa
import pytest

from cfspark.common.errors import InputError
from cfspark.ingest.column_mapping import Header
from cfspark.ingest.dialect import detect_dialect
from cfspark.ingest.event_columns import map_event_columns
from cfspark.ingest.format_inference import FormatInference
from cfspark.ingest.parsing import CONTENT, ParseOptions, parse_batches
from cfspark.ingest.source_settings import EventSource
from cfspark.ingest.time_parsing import parse_time_column

SEPARATORS = [",", ";", "\t", "|", "::", " ", "\x01", "¦"]
TIME_TOKENS = [
    *("2024", "03", "1", "13", "0", "00", "99", "60", "0001", "9999", "31", "1709298000", "1e99"),
    *("20240301", "9223372036854775808", *"-/.,:+TZ年月日时分秒٣²İ", "UTC", "am", "pm", "Mar"),
    *("march", "sept", "sat", "th", "nan", " ", "\u202f", "2024-03-01", "1/2/24 ", "13:00"),
    *("+99:99", "-0500", ".123456789"),
]
TEXT_TOKENS = [
    *("user", "item", "rating", "time", "id", "a", "1", "7", "102", "4.5", '"', '"', '""', "\\"),
    *('\\"', "#", "sep=", "é", "用户ID", "NULL", "1709298000", "", "2024-03-01 13:00"),
    *" \ufeff\x00\x1f\x1a\x85\n\r",
    *SEPARATORS,
]


def generate_seeds():
    deadline = time.monotonic() + float(os.environ.get("CFSPARK_FUZZ_SECONDS", 0))
    return itertools.takewhile(
        lambda seed: seed < 200 or time.monotonic() < deadline, itertools.count()
    )


def check_text(text):
    """Every line that has a value becomes a row or a reject."""
    source = EventSource()
    if (dialect := detect_dialect(text, source)) is None:
        return
    roles = None if dialect.has_header else ("user", "item", "rating", "time")
    header = Header("log", dialect.columns, "{role}={column}", (), roles)
    with suppress(InputError):
        map_event_columns(
            Header(**vars(header) | {"read_sample": dialect.read_sample}), source, "log"
        )
    lines = text.replace("\r", "\n").split("\n")
    options = ParseOptions(dialect, "utf-8", {"last": len(dialect.columns) - 1})
    batch = pa.record_batch({CONTENT: [line.encode() for line in lines]})
    blank_characters = dialect.syntax.separator + ' \t"\x1a'
    skipped = {prefix + line for line in dialect.skipped_lines for prefix in ("", "\ufeff")}
    expected_count = sum(
        bool(line.strip(blank_characters)) and line not in skipped for line in lines
    )
    assert sum(map(len, parse_batches([options], [batch]))) == expected_count


@pytest.mark.parametrize("text", ['"\t"\n'])
def test_text_that_once_crashed_is_parsed_or_rejected(text):
    check_text(text)


def test_random_text_is_parsed_or_rejected():
    for seed in generate_seeds():
        rng = random.Random(seed)
        separator, width = rng.choice(SEPARATORS), rng.randint(1, 6)
        tokens = rng.sample(TEXT_TOKENS, rng.randint(2, 12))
        text = "\n".join(
            separator.join(
                "".join(rng.choices(tokens, k=rng.choice([1, 1, 1, 2, 4]))) for _ in range(width)
            )
            for _ in range(rng.randint(1, 14))
        )
        try:
            check_text(text)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {text!r}") from error


def test_random_times_are_parsed_or_rejected():
    for seed in generate_seeds():
        rng = random.Random(seed)
        values = ["".join(rng.choices(TIME_TOKENS, k=rng.randint(1, 9))) for _ in range(20)]
        for _ in range(20):
            date = rng.choice("-/. ").join(rng.choices([*TIME_TOKENS[:11], "mar", "sept"], k=3))
            clock = " " + ":".join(rng.choices(TIME_TOKENS[1:8], k=rng.randint(2, 3)))
            values.append(date + rng.choice(["", clock]) + rng.choice(["", "pm", "+99:99", "-1"]))
        time_format = rng.choice(["auto", "day_first", "s", "ns", "excel", "ordinal"])
        values = rng.sample(values, rng.choice([1, 2, 40]))
        try:
            times = parse_time_column(
                pa.array(values), FormatInference({"time_format": time_format})
            )
        except Exception as error:
            raise AssertionError(f"seed {seed}: {values!r}, {time_format}") from error
        assert len(times) == len(values)

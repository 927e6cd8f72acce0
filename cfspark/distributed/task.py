"""What runs in a Python worker: one stage's functions, on one partition's blocks.

Tasks read and write the rows of `BLOCK_SCHEMA`. A value is a run of rows on one channel.
"""

from __future__ import annotations

import gc
import os
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple
from zipimport import zipimporter

import numpy as np
import pyarrow as pa

from cfspark.distributed.routing import compute_routes
from cfspark.distributed.serialization import deserialize_value, serialize_value, split_into_chunks

BLOCK_COLUMNS = {
    "route": "int",  # Selects the partition that holds the row.
    "target": "int",  # The route of a message's receiver; null for a value that any task may read.
    "reader": "string",  # `DRIVER` or `EXECUTOR`.
    "channel": "string",  # A string literal, unlike an int, does not change Spark's generated code.
    "sender": "int",
    "position": "int",
    "data": "binary",
}
BLOCK_SCHEMA = ", ".join(f"{name} {sql_type}" for name, sql_type in BLOCK_COLUMNS.items())
DRIVER, EXECUTOR = "driver", "executor"

# A larger `Broadcast` stays on the executors, so the driver's memory does not grow with the input.
MAX_DRIVER_BROADCAST_BYTES = 2 << 20
_OUTPUT_BATCH_ROWS = 1 << 16
_OUTPUT_BATCH_BYTES = 16 << 20

Batches = Iterator[pa.RecordBatch]
ScanFunction = Callable[[Batches], Sequence[Any]]


class StepResult(NamedTuple):
    """An argument that stands for the result of an earlier step."""

    number: int


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Any]


class Receive(NamedTuple):
    """Read a channel: every sender's value as a list, this partition's own, or the only one."""

    channel: str
    senders: Literal["all", "self", "single"]


class PartitionIndex(NamedTuple):
    """The index of the task's partition."""


Step = Call | Receive | PartitionIndex


class Output(NamedTuple):
    """Write a step's result to `channel`.

    "block" is one value per partition, and "broadcast" one from partition 0. "messages" is
    {receiver: value}. "result" is for the driver, and "rows" is an Arrow table of the final schema.
    """

    kind: Literal["block", "broadcast", "messages", "result", "rows"]
    channel: str
    receiver_count: int = 0


@dataclass
class Task:
    partition_count: int
    steps: list[Step] = field(default_factory=list)
    outputs: dict[int, list[Output]] = field(default_factory=dict)
    """By step index."""

    def run(self, batches: Iterable[pa.RecordBatch]) -> Batches:
        """Each result is written as soon as it is computed, and freed after its last use."""
        _prepare_worker()
        route, chunks = _read_chunks(batches)
        index = compute_routes(self.partition_count).index(route) if self.partition_count > 1 else 0
        last_uses: dict[int | str, int] = {}
        for number, step in enumerate(self.steps):
            last_uses |= dict.fromkeys([number, *_list_dependencies(step)], number)
        results: dict[int, Any] = {}
        for number, step in enumerate(self.steps):
            results[number] = _run_step(step, index, results, chunks)
            for output in self.outputs.get(number, ()):
                yield from _write_output(output, results[number], index, self.partition_count)
            for key in {number, *_list_dependencies(step)}:
                if last_uses[key] == number:
                    (chunks if isinstance(key, str) else results).pop(key, None)  # type: ignore[arg-type]


def run_scan(
    function: ScanFunction, channels: Sequence[str], batches: Iterable[pa.RecordBatch]
) -> Batches:
    """Write the summary to the first channel and the blocks to the others. Spark sets `sender`."""
    _prepare_worker()
    for number, (channel, value) in enumerate(zip(channels, function(iter(batches)), strict=True)):
        yield from _write_output(Output("block" if number else "result", channel), value, 0, 1)


def group_chunks(rows: Iterable[Sequence[Any]]) -> dict[str, dict[int, list[Any]]]:
    """(channel, sender, position, data) rows as {channel: {sender: chunks}}, all in order."""
    grouped: dict[str, dict[int, list[Any]]] = defaultdict(dict)
    for channel, sender, _, data in sorted(rows, key=lambda row: (row[1], row[2])):
        grouped[channel].setdefault(sender, []).append(data)
    return grouped


def _list_dependencies(step: Step) -> list[int | str]:
    if isinstance(step, Call):
        return [value.number for value in step.arguments if isinstance(value, StepResult)]
    return [step.channel] if isinstance(step, Receive) else []


def _run_step(
    step: Step, index: int, results: dict[int, Any], chunks: dict[str, dict[int, list[Any]]]
) -> Any:
    if isinstance(step, Call):
        return step.function(
            *(results[arg.number] if isinstance(arg, StepResult) else arg for arg in step.arguments)
        )
    if isinstance(step, PartitionIndex):
        return index
    by_sender = chunks[step.channel]
    if step.senders == "all":
        return [deserialize_value(parts) for parts in by_sender.values() if len(parts[0])]
    return deserialize_value(by_sender[index if step.senders == "self" else 0])


def _read_chunks(batches: Iterable[pa.RecordBatch]) -> tuple[int, dict[str, dict[int, list[Any]]]]:
    """A route of the task's input rows, and their chunks, which are not copied."""
    route = 0
    rows: list[tuple[Any, ...]] = []
    for batch in batches:
        columns = dict(zip(BLOCK_COLUMNS, batch.columns, strict=True))
        route = columns["route"][0].as_py()
        labels = (columns[name].to_pylist() for name in ("channel", "sender", "position"))
        rows += zip(*labels, (chunk.as_buffer() for chunk in columns["data"]), strict=True)
    return route, group_chunks(rows)


def _write_output(output: Output, value: Any, index: int, partition_count: int) -> Batches:
    def write_rows(data: bytes, reader: str = EXECUTOR, target: int | None = None) -> Batches:
        position = 0
        for chunks in split_into_chunks(data) if data else [pa.array([b""])]:
            labels = [
                pa.scalar(compute_routes(partition_count)[index], pa.int32()),
                pa.scalar(target, pa.int32()),
                *map(pa.scalar, (reader, output.channel)),
                pa.scalar(index, pa.int32()),
            ]
            positions = np.arange(position, position := position + len(chunks), dtype=np.int32)
            columns = [*(pa.repeat(label, len(chunks)) for label in labels), positions, chunks]
            yield pa.record_batch(columns, names=list(BLOCK_COLUMNS))

    if output.kind == "rows":
        row_count = len(value) * _OUTPUT_BATCH_BYTES // max(value.nbytes, 1)
        yield from value.to_batches(max_chunksize=min(max(row_count, 1), _OUTPUT_BATCH_ROWS))
    elif output.kind == "result":
        yield from write_rows(pickle.dumps(value), DRIVER)
    elif output.kind == "block":
        yield from write_rows(serialize_value(value))
    elif output.kind == "messages":
        for receiver, target in enumerate(compute_routes(output.receiver_count)):
            # Spark runs no Python on an empty partition, so every receiver gets at least one row.
            if receiver in value or index == 0:
                data = serialize_value(value[receiver]) if receiver in value else b""
                yield from write_rows(data, target=target)
    elif index == 0:
        data = serialize_value(value)
        yield from write_rows(data, DRIVER if len(data) <= MAX_DRIVER_BROADCAST_BYTES else EXECUTOR)


def _prepare_worker() -> None:
    _initialize_worker()
    # Before each task Spark invalidates the import caches, and each zip importer then reads its
    # archive's whole directory again. An import that needs one creates it anew.
    for path, finder in list(sys.path_importer_cache.items()):
        if isinstance(finder, zipimporter):
            del sys.path_importer_cache[path]


@cache
def _initialize_worker() -> None:
    # Spark gives BLAS the task's core count through this variable.
    pa.set_cpu_count(int(os.environ.get("OMP_NUM_THREADS", "1")))
    # Spark collects garbage after each task, and need not traverse the imported modules.
    gc.freeze()

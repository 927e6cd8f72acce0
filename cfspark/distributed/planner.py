"""Divides a graph into stages.

A node's depth is the number of shuffles on the longest path to it. All nodes with the same depth
and partition count share one stage, so chains of functions are fused, and independent work shares
its shuffles. The exception is a stage of one task: independent work in it gets separate stages,
which Spark runs concurrently. A node that is not persisted is computed again in each stage that
uses it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cfspark.distributed.graph import CachedChannel, DriverValue, Node, sort_topologically
from cfspark.distributed.lineage import BlockFrame
from cfspark.distributed.serialization import deserialize_value
from cfspark.distributed.task import Call, Output, PartitionIndex, Receive, Step, StepResult, Task

_channel_numbers = itertools.count()


def create_channel() -> str:
    return str(next(_channel_numbers))


@dataclass
class StageInput:
    """The channels that a stage reads from one source."""

    local: set[str] = field(default_factory=set)
    """Each task reads the block of its own partition."""
    remote: set[str] = field(default_factory=set)
    """Each task reads its messages, or every partition's block."""


@dataclass(eq=False)
class Stage:
    task: Task
    outputs: list[tuple[Node, Output]] = field(default_factory=list)
    inputs: dict[Stage | BlockFrame, StageInput] = field(
        default_factory=lambda: defaultdict(StageInput)
    )
    persisted: dict[Node, str] = field(default_factory=dict)
    """The channel of each node that this stage stores."""

    @property
    def partition_count(self) -> int:
        return self.task.partition_count


def plan_stages(targets: Sequence[Node], outputs: Mapping[Node, Output]) -> list[Stage]:
    """The stages that write `outputs` and store the persisted ancestors of `targets`.

    A stage comes after those that it reads.
    """
    return _Planner(targets).create_stages(outputs)


class _StageKey(NamedTuple):
    depth: int
    partition_count: int
    component: int = 0


class _Planner:
    def __init__(self, targets: Sequence[Node]) -> None:
        self.depths: dict[Node, int] = {}
        for node in sort_topologically(targets):
            depth = max((self.depths[parent] for parent in node.parents), default=0)
            self.depths[node] = depth + _crosses_partitions(node)
        self.components = _find_serial_components(self.depths)
        self.stages: dict[_StageKey, Stage] = {}
        self.sources: dict[tuple[Node, str], tuple[Stage, str]] = {}

    def create_stages(self, outputs: Mapping[Node, Output]) -> list[Stage]:
        for node, output in outputs.items():
            self._get_stage(node).outputs.append((node, output))
        persisted = [node for node in self.depths if node.is_persisted]
        # A broadcast can be computed in any stage of its depth, so the others are assigned first.
        for node in sorted(persisted, key=lambda node: node.is_broadcast):
            stage, channel = self._get_stage(node), create_channel()
            stage.persisted[node] = channel
            stage.outputs.append((node, Output(_get_storage_kind(node), channel)))
            self.sources[node, "block"] = stage, channel
        # Planning a stage adds outputs only to stages with a lower key.
        planned: list[_StageKey] = []
        while remaining := self.stages.keys() - planned:
            planned.append(max(remaining))
            self._plan_steps(self.stages[planned[-1]], planned[-1].depth)
        return [self.stages[key] for key in reversed(planned)]

    def _get_stage(self, node: Node) -> Stage:
        key = _StageKey(self.depths[node], node.partition_count, self.components.get(node, 0))
        if node.is_broadcast and node.is_persisted:
            key = max((other for other in self.stages if other.depth == key.depth), default=key)
        return self.stages.setdefault(key, Stage(Task(key.partition_count)))

    def _find_source(self, node: Node, receiver_count: int = 0) -> tuple[Stage | BlockFrame, str]:
        """Where other stages read `node`: its blocks, or its messages to `receiver_count` tasks."""
        if isinstance(node.stored, CachedChannel) and not receiver_count:
            return node.stored
        key = node, f"messages to {receiver_count}" if receiver_count else "block"
        if key not in self.sources:
            output = Output(
                "messages" if receiver_count else "block", create_channel(), receiver_count
            )
            stage = self._get_stage(node)
            stage.outputs.append((node, output))
            self.sources[key] = stage, output.channel
        return self.sources[key]

    def _plan_steps(self, stage: Stage, depth: int) -> None:
        results: dict[Node, StepResult] = {}
        for target, output in sorted(stage.outputs, key=lambda pair: self.depths[pair[0]]):
            stack = [target]
            while stack:
                node = stack[-1]
                is_computed = self._is_computed_in(node, stage, depth)
                parents = node.parents if is_computed else []
                if missing := [parent for parent in parents if parent not in results]:
                    stack += reversed(missing)
                elif stack.pop() not in results:
                    step = (
                        _build_call(node, results) if is_computed else self._read_input(node, stage)
                    )
                    results[node] = StepResult(len(stage.task.steps))
                    stage.task.steps.append(step)
            stage.task.outputs.setdefault(results[target].number, []).append(output)

    def _is_computed_in(self, node: Node, stage: Stage, depth: int) -> bool:
        if node.is_persisted and self.depths[node] < depth:
            return False
        if node.operation in ("shuffle", "gather"):
            return not _crosses_partitions(node) and stage.partition_count == 1
        return node.operation != "stored"

    def _read_input(self, node: Node, stage: Stage) -> Step:
        if isinstance(node.stored, DriverValue):
            return Call(load_driver_value, [node.stored])
        if node.operation in ("shuffle", "gather"):
            receiver_count = node.partition_count if node.operation == "shuffle" else 0
            source, channel = self._find_source(node.parents[0], receiver_count)
            stage.inputs[source].remote.add(channel)
            return Receive(channel, "all")
        source, channel = self._find_source(node)
        channels = stage.inputs[source]
        (channels.remote if node.is_broadcast else channels.local).add(channel)
        return Receive(channel, "single" if node.is_broadcast else "self")


def _find_serial_components(depths: Mapping[Node, int]) -> dict[Node, int]:
    """Number the connected sets of nodes that follow a shuffle from many partitions to one."""
    components: dict[Node, int] = {}
    for number, (node, depth) in enumerate(depths.items(), 1):
        joined = {components[p] for p in node.parents if p in components and depths[p] == depth}
        if len(joined) > 1:
            components = {
                other: min(joined) if label in joined else label
                for other, label in components.items()
            }
        is_funnel = node.operation == "shuffle" and node.partition_count == 1
        if joined or (is_funnel and _crosses_partitions(node)):
            components[node] = min(joined, default=number)
    return components


def load_driver_value(value: DriverValue) -> Any:
    handle = value.handle
    return deserialize_value([handle if isinstance(handle, bytes) else handle.value])


def _get_storage_kind(node: Node) -> Any:
    return "broadcast" if node.is_broadcast else "block"


def _crosses_partitions(node: Node) -> bool:
    """From one partition to one partition, data stays in the task."""
    is_collective = node.operation in ("shuffle", "gather")
    return is_collective and max(node.partition_count, node.parents[0].partition_count) > 1


def _build_call(node: Node, results: Mapping[Node, StepResult]) -> Step:
    if node.operation == "index":
        return PartitionIndex()
    assert node.function is not None
    arguments = [results[arg] if isinstance(arg, Node) else arg for arg in node.arguments]
    return Call(node.function, arguments)

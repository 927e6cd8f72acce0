"""The graph of operations behind distributed values. Building it submits no job."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from cfspark.distributed.lineage import BlockFrame


class CachedChannel(NamedTuple):
    """A value in Spark's cache."""

    frame: BlockFrame
    channel: str


class DriverValue(NamedTuple):
    """A small serialized `Broadcast`: bytes in the task's closure, or a Spark broadcast of them."""

    handle: Any


@dataclass(eq=False)
class Node:
    """One operation: a map applies `function` to `arguments`, and a shuffle or gather has one."""

    operation: Literal["map", "shuffle", "gather", "index", "stored"]
    partition_count: int
    is_broadcast: bool = False
    function: Callable[..., Any] | None = None
    arguments: tuple[Any, ...] = ()
    is_persisted: bool = False
    """Whether the node is to be stored when it is first computed."""
    siblings: tuple[weakref.ref[Node], ...] = ()
    """The nodes to store in the same job. Strong references would form a cycle."""
    stored: CachedChannel | DriverValue | None = None

    @property
    def parents(self) -> list[Node]:
        return [argument for argument in self.arguments if isinstance(argument, Node)]

    def mark_stored(self, stored: CachedChannel | DriverValue) -> None:
        """Drop the parents, so that they can be unpersisted. Spark retains the lineage."""
        self.operation, self.stored = "stored", stored
        self.function, self.arguments, self.siblings, self.is_persisted = None, (), (), False


def sort_topologically(targets: Iterable[Node]) -> list[Node]:
    """`targets`, their ancestors and whatever is persisted with those, parents first."""
    ordered: dict[Node, None] = {}
    roots = list(targets)
    for root in roots:
        stack = [root]
        while stack:
            if missing := [parent for parent in stack[-1].parents if parent not in ordered]:
                stack += reversed(missing)
            elif (node := stack.pop()) not in ordered:
                ordered[node] = None
                roots += filter(None, (sibling() for sibling in node.siblings))
    return list(ordered)

"""The memory and cores that this process may use, within the limits of its cgroup."""

import os
from pathlib import Path
from typing import NamedTuple

# By the controller that /proc/self/cgroup names: none in cgroup v2, and "memory" in v1.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


class Machine(NamedTuple):
    memory_bytes: int
    core_count: int


def inspect_machine(root: Path = Path("/")) -> Machine:
    """`root` is where /proc and /sys are mounted."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller in _LIMIT_FILES:
            # A limit on any ancestor applies, and a container mounts its own group as the root.
            for ancestor in Path(group.lstrip("/"), "_").parents:
                path = root / "sys/fs/cgroup" / controller / ancestor / _LIMIT_FILES[controller]
                if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdecimal():
                    limits.append(int(text))
    has_affinity = hasattr(os, "sched_getaffinity")
    return Machine(
        min(limits), len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    )

"""The limits on our memory and cores that a container, a systemd unit or a Slurm job sets.

A process sees the whole host, and is held to the limits of its control group and of each group above that one.
"""

import math
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from appliance.utils.files import MIB

_OWN_PROCESS = Path("/proc/self")
_MEMORY_FILES = {"memory.max": ("anon", "shmem"), "memory.limit_in_bytes": ("total_rss", "total_shmem")}
"""For cgroup v2 and v1: the file with the limit, and the keys of memory.stat that count what cannot be dropped."""


def cpu_limit() -> int:
    """The number of cores that we may use."""
    quotas = [quota for group in _control_groups(_OWN_PROCESS, "cpu") if (quota := _cpu_quota(group))]
    if allocated := _slurm_number("SLURM_CPUS_ON_NODE"):
        quotas.append(allocated)
    return min([len(os.sched_getaffinity(0)), *quotas])


def cgroup_memory() -> list[tuple[int, int]]:
    """The free and total bytes of each control group that limits our memory. Cached files count as free."""
    pools = []
    for group in _control_groups(_OWN_PROCESS, "memory"):
        for name, keys in _MEMORY_FILES.items():
            with suppress(OSError, ValueError):
                limit = int((group / name).read_text())
                usage = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                pools.append((limit - sum(int(usage.get(key, 0)) for key in keys), limit))
    return pools


def slurm_memory() -> int | None:
    """The bytes that a Slurm job has on this node. Not every cluster enforces that with a control group."""
    for_the_cores = _slurm_number("SLURM_MEM_PER_CPU") * _slurm_number("SLURM_CPUS_ON_NODE")
    return (_slurm_number("SLURM_MEM_PER_NODE") or for_the_cores) * MIB or None


def _slurm_number(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


def _cpu_quota(group: Path) -> int | None:
    """The whole cores that a group's quota amounts to. Without a quota, v2 says `max` and v1 says -1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
            if quota > 0:
                return math.ceil(quota / period)
    return None


@cache
def _control_groups(process: Path, controller: str) -> list[Path]:
    """The folders of a process's control group and of the visible ones above it, in v2 and in this controller's v1."""
    try:
        memberships = [line.split(":", 2) for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines()]
        mounts = os.fsdecode((process / "mountinfo").read_bytes()).splitlines()
    except OSError:
        return []
    groups = {name: Path(path) for _, names, path in memberships for name in names.split(",")}
    folders = []
    for mount in mounts:
        place, _, filesystem = mount.partition(" - ")
        is_v1 = filesystem.startswith("cgroup ") and controller in filesystem.split()[-1].split(",")
        group = groups.get(controller if is_v1 else "")
        if not group or not (is_v1 or filesystem.startswith("cgroup2 ")):
            continue
        # A container may have only a part of the tree mounted.
        top, mount_point = (Path(_unescape(field)) for field in place.split()[3:5])
        below = group.relative_to(top) if group.is_relative_to(top) else Path()
        folders += [mount_point / each for each in (below, *below.parents)]
    return folders


def _unescape(field: str) -> str:
    """Decode a path in mountinfo, which writes a space or a backslash in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)

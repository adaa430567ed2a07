"""The limits of control groups and Slurm jobs, read from folders that are laid out as the kernel's are."""

import os

import pytest

from appliance.machine import limits
from appliance.machine.detect import GIB, this_machine
from appliance.machine.headroom import free_memory_share

JOB = "system.slice/slurmstepd.scope/job_7"
VERSION_2 = {
    "proc/cgroup": f"0::/{JOB}/step_batch\n",
    "proc/mountinfo": "30 24 0:26 / ROOT/cgroup\\040tree rw shared:4 - cgroup2 cgroup2 rw\n",
    f"cgroup tree/{JOB}/step_batch/memory.max": "max\n",
    f"cgroup tree/{JOB}/step_batch/cpu.max": "max 100000\n",
    f"cgroup tree/{JOB}/memory.max": f"{2 * GIB}\n",
    f"cgroup tree/{JOB}/memory.stat": f"anon {GIB}\nfile {GIB // 2}\nshmem {7 * GIB // 8}\n",
    f"cgroup tree/{JOB}/cpu.max": "800000 100000\n",
    "cgroup tree/system.slice/cpu.max": "250000 100000\n",
}
# A container has only its own part of each tree mounted.
VERSION_1 = {
    "proc/cgroup": "4:memory:/docker/a/job\n3:cpu,cpuacct:/docker/a/job\n0::/\n",
    "proc/mountinfo": "31 24 0:27 /docker/a ROOT/memory ro - cgroup cgroup rw,memory\n"
    "32 24 0:28 /docker/a ROOT/cpu ro - cgroup cgroup rw,cpu,cpuacct\n",
    "memory/memory.limit_in_bytes": "9223372036854771712\n",
    "memory/memory.stat": "total_rss 0\n",
    "memory/job/memory.limit_in_bytes": f"{2 * GIB}\n",
    "memory/job/memory.stat": f"rss 0\ntotal_rss {GIB}\ntotal_shmem {7 * GIB // 8}\n",
    "cpu/job/cpu.cfs_quota_us": "-1\n",
    "cpu/job/cpu.cfs_period_us": "100000\n",
    "cpu/cpu.cfs_quota_us": "250000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.fixture(autouse=True)
def sixteen_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_OWN_PROCESS", tmp_path / "proc")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    for name in ("SLURM_CPUS_ON_NODE", "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1], ids=["v2", "v1"])
def test_the_tightest_limit_of_any_group_above_us_counts(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.replace("ROOT", str(tmp_path)))
    machine = this_machine()
    assert (machine.cpus, machine.memory_gib, machine.used_memory_gib) == (3, 2, 1.9)
    assert free_memory_share() == 1 / 16


@pytest.mark.parametrize(("name", "mib"), [("SLURM_MEM_PER_NODE", "2048"), ("SLURM_MEM_PER_CPU", "512")])
def test_a_slurm_allocation_counts_where_no_group_enforces_it(monkeypatch, name, mib):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    monkeypatch.setenv(name, mib)
    machine = this_machine()
    assert (machine.cpus, machine.memory_gib) == (4, 2)


def test_a_job_that_asks_for_all_memory_has_the_machines(monkeypatch):
    whole = this_machine().memory_gib
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    assert this_machine().memory_gib == whole

"""Runs one of Slime's tools on several GPUs: `python -m appliance.trainers.slime.worker.tools RANKS TOOL FLAGS`.

Each rank is told its number here. By itself, the converter would take it from any Slurm job that it finds itself in.
"""

import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from appliance.trainers.slime.worker.patches import rendezvous_in_file, unpickle_real_classes

_MODULE = "appliance.trainers.slime.worker.tools"
_RANK_FLAG = "--rendezvous-file"
"""As the first argument, this makes the process one rank instead of their launcher."""


def run_ranks(count: int, command: Sequence[str]) -> int:
    """Run `count` ranks of a tool, and return an exit status.

    The first rank that fails ends them all. Whoever started this process enforces the deadline.
    """
    with tempfile.TemporaryDirectory() as folder:
        argv = [sys.executable, "-m", _MODULE, _RANK_FLAG, f"{folder}/ranks", *command]
        processes = []
        for rank in range(count):
            variables = {"WORLD_SIZE": str(count), "RANK": str(rank), "LOCAL_RANK": str(rank)}
            processes.append(subprocess.Popen(argv, env=os.environ | variables))
        statuses = _wait_for_all_or_failure(processes)
        for process in processes:
            process.kill()
            process.wait()
    if -signal.SIGKILL in statuses:
        print("The tool was killed. The kernel does this when memory runs out.", file=sys.stderr)
    return 1 if any(statuses) else 0


def _wait_for_all_or_failure(processes: Sequence[subprocess.Popen[bytes]]) -> list[int | None]:
    """Return the exit statuses, with None for a process that still runs."""
    while True:
        statuses = [process.poll() for process in processes]
        if any(statuses) or None not in statuses:
            return statuses
        time.sleep(0.1)


def _run_rank(rendezvous_file: str, command: Sequence[str]) -> None:
    with rendezvous_in_file(rendezvous_file), unpickle_real_classes():
        sys.argv = list(command)
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == _RANK_FLAG:
        _run_rank(sys.argv[2], sys.argv[3:])
    else:
        sys.exit(run_ranks(int(sys.argv[1]), sys.argv[2:]))

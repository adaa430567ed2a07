"""`python -m appliance.trainers.slime.worker.tools RANKS TOOL FLAGS` runs one of Slime's tools once on each of RANKS GPUs.

By itself the converter takes its rank from whatever Slurm job it finds itself in, and listens on port 12355 of every
interface. Here the ranks meet in a file. The exporter unpickles Megatron's classes as dummies, which fails where
Python pickles an enum by its name, as 3.11.2 does. Here it gets the real classes.
"""

import os
import pickle
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

_AS_RANK = "--meet-in"


def run_ranks(count: int, command: Sequence[str]) -> int:
    """The first failure ends them all. Whoever started us keeps the deadline."""
    with tempfile.TemporaryDirectory() as folder:
        argv = [sys.executable, "-m", "appliance.trainers.slime.worker.tools", _AS_RANK, f"{folder}/ranks", *command]
        ranks = [
            subprocess.Popen(argv, env=os.environ | {"WORLD_SIZE": str(count), "RANK": rank, "LOCAL_RANK": rank})
            for rank in map(str, range(count))
        ]
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            time.sleep(0.1)
        for rank in ranks:
            rank.kill()
            rank.wait()
    if -signal.SIGKILL in statuses:
        print("It was killed. The kernel does this when memory runs out.", file=sys.stderr)
    return int(any(statuses))


def _run_tool(meeting: str, command: Sequence[str]) -> None:
    import torch.distributed

    sys.argv = list(command)
    in_file = partial(torch.distributed.init_process_group, init_method=f"file://{meeting}")
    plain_load, plain_pickle = torch.load, SimpleNamespace(**vars(pickle))

    def load(*arguments: Any, **options: Any) -> Any:
        if options.get("weights_only") is False:
            options.setdefault("pickle_module", plain_pickle)
        return plain_load(*arguments, **options)

    with patch.object(torch.distributed, "init_process_group", in_file), patch.object(torch, "load", load):
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == _AS_RANK:
        _run_tool(sys.argv[2], sys.argv[3:])
    else:
        sys.exit(run_ranks(int(sys.argv[1]), sys.argv[2:]))

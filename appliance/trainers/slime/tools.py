"""`python -m appliance.trainers.slime.tools RANKS TOOL FLAGS` runs one of Slime's tools once on each of RANKS GPUs.

By itself the converter takes its rank from whatever Slurm job it finds itself in, and listens on port 12355 of every
interface. Here the ranks meet in a file.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import wait
from unittest.mock import patch


def run_ranks(count: int, command: Sequence[str]) -> int:
    """The first failure ends them all. Whoever started us keeps the deadline."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=_rank, args=(rank, count, folder, command)) for rank in range(count)]
        for process in ranks:
            process.start()
        running = list(ranks)
        while running and not any(process.exitcode for process in ranks):
            wait([process.sentinel for process in running], 1)
            running = [process for process in running if process.is_alive()]
        for process in running:
            process.kill()
            process.join()
    if killed := [rank for rank, process in enumerate(ranks) if process not in running and process.exitcode == -9]:
        print(f"Rank {killed[0]} was killed. The kernel does this when memory runs out.", file=sys.stderr)
    return int(any(process.exitcode for process in ranks))


def _rank(rank: int, count: int, folder: str, command: Sequence[str]) -> None:
    os.environ.update(WORLD_SIZE=str(count), RANK=str(rank), LOCAL_RANK=str(rank))
    import torch.distributed

    # As in a process of its own. Megatron's checkpoint writer starts processes too.
    multiprocessing.set_start_method(None, force=True)
    sys.argv = list(command)
    in_file = partial(torch.distributed.init_process_group, init_method=f"file://{folder}/ranks")
    with patch.object(torch.distributed, "init_process_group", in_file):
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    sys.exit(run_ranks(int(sys.argv[1]), sys.argv[2:]))

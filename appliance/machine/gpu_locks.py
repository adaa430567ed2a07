"""Keeps two runs, or a run and an evaluation, off the same GPU."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from appliance.errors import UserError
from appliance.machine.detect import gpu_uuids
from appliance.utils.locks import try_lock
from appliance.utils.paths import home
from appliance.utils.text import one_line


@contextmanager
def lock_gpus(indices: Iterable[int], holder: str) -> Iterator[None]:
    """Lock the GPUs with these nvidia-smi numbers during the block, or raise `UserError` naming who holds one.

    The kernel releases the locks if we die.
    """
    folder = home() / "gpus"
    # Every Slurm job and container counts its GPUs from 0, and the MIG instances of a GPU share its number.
    uuids = gpu_uuids()
    with ExitStack() as locks:
        for index in sorted(set(indices)):
            folder.mkdir(parents=True, exist_ok=True)
            file = locks.enter_context((folder / uuids.get(index, str(index))).open("a+"))
            if not try_lock(file):
                file.seek(0)
                raise UserError(
                    f"GPU {index} is held by {one_line(file.read()) or 'another run'}.",
                    "Wait for that or stop it, or give this one other GPUs with CUDA_VISIBLE_DEVICES.",
                )
            file.truncate(0)
            print(holder, end="", file=file, flush=True)
        yield

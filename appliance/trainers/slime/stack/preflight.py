"""What can be known to go wrong before anything large is downloaded. All of it is said at once."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from appliance.errors import InfraError, TaskError, UserError
from appliance.machine.detect import GIB, Machine
from appliance.sandbox.images.credentials import find_credentials
from appliance.sandbox.images.reference import DOCKER_HUB, parse_reference
from appliance.trainers.slime.stack.stack import Stack
from appliance.trainers.slime.stack.steps import release

SHARED_MEMORY = Path("/dev/shm")
_LEAST_SHARED_GIB = 1
_AMPLE_SHARED_GIB = 8
_IDLE_GIB = 1
_BUSY_SHARE = 0.1
_ANONYMOUS_PULLS = 100
_FIRST_DRIVER = {12: 525, 13: 580}


@dataclass(frozen=True)
class _Finding:
    cause: str
    fix: str
    fatal: bool = False


def preflight(
    stack: Stack,
    machine: Machine,
    gpus: Sequence[int],
    *,
    host_memory_gib: float,
    disk: Mapping[str, tuple[Path, float]],
    images: Sequence[str],
    rough: Mapping[str, tuple[Path, float]] | None = None,
) -> list[str]:
    """Returns notes. `disk` says where each thing goes and how many GiB it has yet to take; the stack adds its own.

    `rough` is more of that, but so uncertain that it only leads to a warning.
    """
    needs = stack.way.needs()
    findings = [
        *_driver(machine, needs.cuda, stack.title),
        *_busy(machine, gpus),
        *_memory(machine, host_memory_gib),
        *(_shared_memory() if needs.host_shared_memory else ()),
        *_disk({**({"the GPU stack": needs.disk} if needs.disk else {}), **disk}, rough or {}),
        *_login([*images, *filter(None, [needs.pull])]),
    ]
    if fatal := [each for each in findings if each.fatal]:
        raise UserError("\n".join(each.cause for each in fatal), " ".join(dict.fromkeys(each.fix for each in fatal)))
    return [f"{each.cause} {each.fix}".strip() for each in findings]


def _driver(machine: Machine, wanted: str, title: str) -> Iterator[_Finding]:
    if not wanted:
        return
    if not machine.cuda:
        yield _Finding("The NVIDIA driver does not answer, so its version is unchecked.", "Check `nvidia-smi`.")
        return
    cause = f"Driver {machine.driver} supports CUDA up to {machine.cuda}, and {title} has CUDA {wanted}."
    have, want = release(machine.cuda), release(wanted)
    if have[0] < want[0]:
        fix = f"Install driver {_FIRST_DRIVER[want[0]]} or newer."
        if have[0] == 12:
            fix += " Or use Slime's image, which has CUDA 12, under Docker, Podman or Apptainer."
        yield _Finding(cause, fix, fatal=True)
    elif have < want:
        yield _Finding(cause, "That usually works. If a kernel does not load, update the driver.")


def _busy(machine: Machine, gpus: Sequence[int]) -> Iterator[_Finding]:
    for place, gpu in enumerate(machine.gpus):
        index = place if gpu.index is None else gpu.index
        if index in gpus and gpu.used_gib > _IDLE_GIB:
            yield _Finding(
                f"GPU {index} is in use: {gpu.used_gib:g} of its {gpu.memory_gib:g} GiB are taken.",
                "End what `nvidia-smi` lists there, or name other GPUs in CUDA_VISIBLE_DEVICES.",
                fatal=gpu.used_gib > _BUSY_SHARE * gpu.memory_gib,
            )


def _memory(machine: Machine, wanted: float) -> Iterator[_Finding]:
    if wanted > machine.memory_gib:
        yield _Finding(
            f"The run needs an estimated {wanted:.0f} GiB of memory, and this machine has {machine.memory_gib:.0f}.",
            "Choose a smaller model, set slime.optimizer_offload = false, or give the machine more memory.",
            fatal=True,
        )


def _shared_memory() -> Iterator[_Finding]:
    free = _free_gib(SHARED_MEMORY) if SHARED_MEMORY.is_dir() else 0
    if free < _AMPLE_SHARED_GIB:
        yield _Finding(
            f"{SHARED_MEMORY} has {free:.2f} GiB free. NCCL and Ray need {_LEAST_SHARED_GIB}, and do better with "
            f"{_AMPLE_SHARED_GIB}.",
            f"Start a container with `--shm-size 64g`, or run `sudo mount -o remount,size=64G {SHARED_MEMORY}`.",
            fatal=free < _LEAST_SHARED_GIB,
        )


def _disk(wanted: Mapping[str, tuple[Path, float]], rough: Mapping[str, tuple[Path, float]]) -> Iterator[_Finding]:
    volumes: dict[int, dict[str, float]] = defaultdict(dict)
    places: dict[int, Path] = {}
    for what, (where, gib) in {**wanted, **rough}.items():
        existing = next(path for path in (where.absolute(), *where.absolute().parents) if os.path.exists(path))
        if gib > 0:
            volumes[device := existing.stat().st_dev][what] = gib
            places.setdefault(device, existing)
    for device, parts in volumes.items():
        total, free = sum(parts.values()), _free_gib(places[device])
        listed = ", ".join(f"{gib:.0f} for {what}" for what, gib in parts.items())
        cause = (
            f"The volume of {places[device]} needs an estimated {total:.0f} GiB ({listed}), and has {free:.0f} free."
        )
        certain = sum(gib for what, gib in parts.items() if what in wanted)
        yield _Finding(cause, _more_room(total) if total > free else "", fatal=certain > free)


def _more_room(gib: float) -> str:
    mounted = [each.mountpoint for each in psutil.disk_partitions() if "rw" in each.opts.split(",")]
    free, volume = max(((_free_gib(Path(path)), path) for path in mounted if os.path.isdir(path)), default=(0, ""))
    how = "APPLIANCE_HOME moves runs and the stack, HF_HOME moves models, and Docker and Podman have their own setting."
    if free >= gib:
        return f"{volume} has {free:.0f} GiB free: move there. {how}"
    return f"Make room or add a volume, or lower tasks.limit or the number of checkpoints kept. {how}"


def _free_gib(path: Path) -> float:
    try:
        return shutil.disk_usage(path).free / GIB
    except OSError:
        return 0


def _login(images: Sequence[str]) -> Iterator[_Finding]:
    names = set()
    for image in images:
        with suppress(TaskError):  # That task is set aside when its turn comes.
            names.add(parse_reference(image))
    from_hub = sorted((name for name in names if name.registry == DOCKER_HUB), key=str)
    if len(from_hub) <= _ANONYMOUS_PULLS:
        return
    cause = f"The run pulls up to {len(from_hub)} images from Docker Hub"
    try:
        if not find_credentials(from_hub[0]):
            yield _Finding(
                f"{cause}, which allows about {_ANONYMOUS_PULLS} in six hours without a login.",
                "Run `docker login` or `podman login`, or the run will wait for images.",
            )
    except InfraError as error:
        yield _Finding(f"{cause}, and your login cannot be read. {error.cause}", error.fix)

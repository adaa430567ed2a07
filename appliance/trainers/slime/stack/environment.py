"""The provider that builds a stack from our locks: Python and compilers from conda-forge, the packages from PyPI.

It needs only the driver from the machine. Each stage writes a `.done` file, so an interruption repeats only one.
"""

import os
import platform
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from uv import find_uv_bin

from appliance.errors import InfraError, UserError
from appliance.install.conda import MIRROR_VARIABLE, CondaPackage, package_url, unpack
from appliance.install.environment import lock_file
from appliance.machine.detect import Gpu, this_machine
from appliance.trainers.slime.stack.common import (
    LONG_SECONDS,
    build_lock,
    folder_key,
    stack_folder,
    start_reporting,
    version_numbers,
)
from appliance.trainers.slime.stack.pins import EnvironmentPins
from appliance.trainers.slime.stack.preinstalled import Preinstalled, isolation
from appliance.trainers.slime.stack.provider import StackRequirements
from appliance.utils.commands import CommandFailed, run_command
from appliance.utils.files import write_atomically
from appliance.utils.paths import shipped_path
from appliance.utils.progress import Progress

_LOCKS = ("stack-tools", "stack", "stack-source")
# NVIDIA's layout, which builds expect. Through conda's own link in targets/, nvcc does not find its parts.
_TOOLKIT_LAYOUT = {
    "bin": "bin",
    "nvvm": "nvvm",
    "include": "targets/x86_64-linux/include",
    "lib64": "targets/x86_64-linux/lib",
}
_GENERATIONS = ("8", "9", "10", "12")  # Ampere and Ada, Hopper, and the two kinds of Blackwell.
_GIB_PER_COMPILER = 9  # As flash-attn's own build reckons.
_IMAGE_INSTEAD = 'Use Slime\'s image instead: set slime.stack to "docker", "podman" or "apptainer".'
_DOWNLOAD_FIX = (
    "Check the network and the free disk space, then launch again. "
    f"For mirrors, set PIP_INDEX_URL and {MIRROR_VARIABLE}."
)
_BUILD_FIX = f"If a compiler ran out of memory, launch again with a small MAX_JOBS, such as 4. {_IMAGE_INSTEAD}"


class BuiltEnvironment(Preinstalled):
    """The stack provider that installs and compiles an environment of our own, and then runs it on this machine."""

    def __init__(self, pins: EnvironmentPins, gpus: Sequence[Gpu]) -> None:
        self._pins = pins
        self._gpus = gpus
        generations = sorted({gpu.capability.partition(".")[0] for gpu in gpus}) or ["9"]
        self._architectures = ";".join(f"{generation}0" for generation in generations)
        key = folder_key([lock_file(name).read_text() for name in _LOCKS], self._architectures)
        self._folder = stack_folder() / f"environment-{key}"
        self._prefix = self._folder / "prefix"
        self._toolkit = self._prefix / "cuda"
        self._scratch = self._folder / "scratch"
        super().__init__(self._prefix / "bin/python")
        self.title = f"an environment with CUDA {pins.cuda}"
        self.fix = f"Remove {self._folder} and launch again. If that does not help: {_IMAGE_INSTEAD}"

    @property
    def notes(self) -> tuple[str, ...]:
        if self._is_done("all"):
            return super().notes
        building = "The first launch compiles flash-attn and Transformer Engine's binding, which can take an hour."
        return (building, *super().notes)

    def requirements(self) -> StackRequirements:
        if self._is_done("all"):
            return StackRequirements(cuda=self._pins.cuda)
        if problem := self._machine_problem():
            raise UserError(f"The GPU stack's own environment {problem}.", _IMAGE_INSTEAD)
        if re.search(r"[^\w/.+@-]", str(self._folder), re.ASCII):
            raise UserError(
                f"CUDA's compilers cannot work in {self._folder}.",
                "Choose an APPLIANCE_HOME of plain letters and digits, without spaces.",
            )
        return StackRequirements(cuda=self._pins.cuda, disk=(stack_folder(), self._pins.gib))

    def ensure(self, progress: Progress) -> None:
        self._isolation = isolation()
        if not self.requirements().disk:
            return
        with build_lock(self._folder):
            self._folder.mkdir(exist_ok=True)
            self._run_stage("tools", self._install_tools, _DOWNLOAD_FIX, progress)
            self._run_stage("wheels", self._install_wheels, _DOWNLOAD_FIX, progress)
            for lock_entry in re.split(r"(?m)^(?=\w)", lock_file("stack-source").read_text())[1:]:
                package = lock_entry.partition("==")[0]
                self._run_stage(package, partial(self._build_package, package, lock_entry), _BUILD_FIX, progress)
            self._run_stage("all", self._remove_downloads, "", progress)

    def _run_stage(self, name: str, stage: Callable[[Progress], None], fix: str, progress: Progress) -> None:
        if self._is_done(name):
            return
        try:
            stage(progress)
        except CommandFailed as error:
            raise InfraError(error.cause, fix) from error
        write_atomically(self._folder / f"{name}.done", "")

    def _is_done(self, stage: str) -> bool:
        return (self._folder / f"{stage}.done").exists()

    def _machine_problem(self) -> str:
        """Why the environment cannot work on this machine, as the end of a sentence, or nothing."""
        if platform.machine() != "x86_64":
            return f"is locked for x86_64, and this machine is {platform.machine()}"
        _, glibc = platform.libc_ver()
        if version_numbers(glibc) < version_numbers(self._pins.glibc):
            return f"needs glibc {self._pins.glibc}, and this machine has {glibc or 'another C library'}"
        for gpu in self._gpus:
            if gpu.capability.partition(".")[0] not in _GENERATIONS:
                return f"has no kernels for {gpu.name}, whose compute capability is {gpu.capability}"
        return ""

    def _install_tools(self, progress: Progress) -> None:
        pin = self._pins.micromamba
        micromamba = CondaPackage(
            path=pin.path, size=pin.size, sha256=pin.sha256, files={"bin/micromamba": "micromamba"}
        )
        unpack(micromamba, self._scratch, progress)
        urls = [package_url(line) for line in lock_file("stack-tools").read_text().splitlines()[1:]]
        listing = self._scratch / "tools.txt"
        listing.write_text("\n".join(["@EXPLICIT", *urls, ""]))
        shutil.rmtree(self._prefix, ignore_errors=True)
        command: list[str | Path] = [self._scratch / "micromamba", "create", "--no-rc", "--yes", "--file", listing]
        command += ["--root-prefix", self._scratch / "conda", "--prefix", self._prefix]
        # With the user's HOME, micromamba would list the environment in ~/.conda.
        self._run("Installing Python and CUDA's compilers", command, {"HOME": str(self._scratch)}, progress)
        self._toolkit.mkdir()
        for name, target in _TOOLKIT_LAYOUT.items():
            (self._toolkit / name).symlink_to(self._prefix / target)

    def _install_wheels(self, progress: Progress) -> None:
        options = ["--only-binary", ":all:", f"--requirements={lock_file('stack')}"]
        self._uv_install("Installing SGLang and PyTorch", options, {}, progress)

    def _build_package(self, name: str, lock_entry: str, progress: Progress) -> None:
        listing = self._scratch / f"{name}.txt"
        listing.write_text(lock_entry)
        machine = this_machine()
        jobs = max(1, min(machine.cpus, int(machine.memory_gib / _GIB_PER_COMPILER)))
        variables = self._host_variables() | {
            "MAX_JOBS": os.environ.get("MAX_JOBS") or str(jobs),
            "FLASH_ATTN_CUDA_ARCHS": self._architectures,
            # Otherwise both fetch a wheel that no lock covers.
            "FLASH_ATTENTION_FORCE_BUILD": "TRUE",
            "NVTE_PYTORCH_FORCE_BUILD": "TRUE",
        }
        options = ["--verbose", "--no-build-isolation", f"--requirements={listing}"]
        self._uv_install(f"Building {name}", options, variables, progress)

    def _remove_downloads(self, progress: Progress) -> None:
        progress("Removing downloads")
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _uv_install(self, what: str, options: Sequence[str], variables: Mapping[str, str], progress: Progress) -> None:
        command: list[str | Path] = ["bash", shipped_path("setup") / "pip_settings.sh", find_uv_bin(), "pip", "install"]
        command += ["--python", self.python, "--no-deps", "--require-hashes", "--reinstall", *options]
        # A shared cache would hand out a flash-attn that was built for other GPUs.
        cache = {"UV_CACHE_DIR": str(self._scratch / "uv"), "UV_NO_CONFIG": "1"}
        self._run(what, command, {**variables, **cache}, progress)

    def _run(self, what: str, command: Sequence[str | Path], variables: Mapping[str, str], progress: Progress) -> None:
        env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "CONDA_", "MAMBA_"))}
        report = start_reporting(what, progress)
        run_command(what, command, seconds=LONG_SECONDS, env={**env, **variables}, report=report)

    def _host_variables(self) -> dict[str, str]:
        """The variables that lead every build and import to our CUDA. The machine's may be another major version."""
        wheels = self._prefix / f"lib/python{self._pins.python}/site-packages/nvidia"
        cuda = wheels / f"cu{version_numbers(self._pins.cuda)[0]}"
        parts = [cuda, wheels / "cudnn", wheels / "nccl"]
        libraries = [str(part / "lib") for part in parts]
        return {
            "PATH": f"{self._prefix}/bin:{os.environ.get('PATH', os.defpath)}",
            "CC": f"{self._prefix}/bin/gcc",
            "CXX": f"{self._prefix}/bin/g++",
            "CUDA_HOME": str(self._toolkit),
            "CUDA_PATH": str(self._toolkit),
            # Transformer Engine tries these three before /usr/local/cuda.
            "CUDNN_HOME": str(wheels / "cudnn"),
            "CURAND_HOME": str(cuda),
            "NVRTC_HOME": str(cuda),
            # Unlike CPATH, this comes after a build's own folders. The wheels hold some headers of a later nvcc.
            "CPLUS_INCLUDE_PATH": ":".join(str(part / "include") for part in [self._toolkit, *parts]),
            "LIBRARY_PATH": ":".join(libraries),
            # The machine's own come last, for the driver.
            "LD_LIBRARY_PATH": ":".join(filter(None, [*libraries, os.environ.get("LD_LIBRARY_PATH")])),
            "PYTHONNOUSERSITE": "1",
        }

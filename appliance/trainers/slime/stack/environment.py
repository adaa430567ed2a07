"""A stack of our own from the locks: Python and compilers from conda-forge, the packages from PyPI.

It needs only the driver from the machine. Each stage leaves a mark when it is done, so an interruption repeats one.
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
from appliance.install.conda import MIRROR_VARIABLE, CondaPackage, address, unpack
from appliance.install.environment import lock_file
from appliance.machine.detect import Gpu, this_machine
from appliance.trainers.slime.stack.pins import EnvironmentPins
from appliance.trainers.slime.stack.preinstalled import Preinstalled, isolation
from appliance.trainers.slime.stack.provider import Requirements
from appliance.trainers.slime.stack.steps import LONG_SECONDS, digest, making, release, reporter, stack_folder
from appliance.utils.commands import CommandFailed, run_command
from appliance.utils.files import write_atomically
from appliance.utils.paths import shipped
from appliance.utils.progress import Progress

_LOCKS = ("stack-tools", "stack", "stack-source")
# NVIDIA's layout, which builds expect. Through conda's own link in targets/, nvcc does not find its parts.
_TOOLKIT = {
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
    def __init__(self, pins: EnvironmentPins, gpus: Sequence[Gpu]) -> None:
        self._pins, self._gpus = pins, gpus
        generations = sorted({gpu.capability.partition(".")[0] for gpu in gpus}) or ["9"]
        self._architectures = ";".join(f"{generation}0" for generation in generations)
        made_from = digest([lock_file(name).read_text() for name in _LOCKS], self._architectures)
        self._folder = stack_folder() / f"environment-{made_from}"
        self._prefix = self._folder / "prefix"
        self._toolkit = self._prefix / "cuda"
        super().__init__(self._prefix / "bin/python")
        self.title = f"an environment with CUDA {pins.cuda}"
        self.repair = f"Remove {self._folder} and launch again. If that does not help: {_IMAGE_INSTEAD}"

    @property
    def notes(self) -> tuple[str, ...]:
        building = "The first launch compiles flash-attn and Transformer Engine's binding, which can take an hour."
        return (*[building] * (not self._done("all")), *super().notes)

    def needs(self) -> Requirements:
        if self._done("all"):
            return Requirements(self._pins.cuda)
        if obstacle := self._obstacle():
            raise UserError(f"The GPU stack's own environment {obstacle}.", _IMAGE_INSTEAD)
        if re.search(r"[^\w/.+@-]", str(self._folder), re.ASCII):
            raise UserError(
                f"CUDA's compilers cannot work in {self._folder}.",
                "Choose an APPLIANCE_HOME of plain letters and digits, without spaces.",
            )
        return Requirements(self._pins.cuda, (stack_folder(), self._pins.gib))

    def ensure(self, progress: Progress) -> None:
        self._isolation = isolation()
        if not self.needs().disk:
            return
        stages: list[tuple[str, Callable[[Progress], None], str]] = [
            ("tools", self._install_tools, _DOWNLOAD_FIX),
            ("wheels", self._install_wheels, _DOWNLOAD_FIX),
        ]
        for entry in re.split(r"(?m)^(?=\w)", lock_file("stack-source").read_text())[1:]:
            name = entry.partition("==")[0]
            stages.append((name, partial(self._build, name, entry), _BUILD_FIX))
        with making(self._folder):
            self._folder.mkdir(exist_ok=True)
            for name, stage, fix in [*stages, ("all", self._tidy, "")]:
                if not self._done(name):
                    try:
                        stage(progress)
                    except CommandFailed as error:
                        raise InfraError(error.cause, fix) from error
                    write_atomically(self._folder / f"{name}.done", "")

    def _obstacle(self) -> str:
        if platform.machine() != "x86_64":
            return f"is locked for x86_64, and this machine is {platform.machine()}"
        if release(found := platform.libc_ver()[1]) < release(self._pins.glibc):
            return f"needs glibc {self._pins.glibc}, and this machine has {found or 'another C library'}"
        for gpu in self._gpus:
            if gpu.capability.partition(".")[0] not in _GENERATIONS:
                return f"has no kernels for {gpu.name}, whose compute capability is {gpu.capability}"
        return ""

    def _done(self, stage: str) -> bool:
        return (self._folder / f"{stage}.done").exists()

    def _install_tools(self, progress: Progress) -> None:
        pin = self._pins.micromamba
        unpack(CondaPackage(pin.path, pin.size, pin.sha256, {"bin/micromamba": "micromamba"}), self._scratch, progress)
        lines = [address(line) for line in lock_file("stack-tools").read_text().splitlines()[1:]]
        (listing := self._scratch / "tools.txt").write_text("\n".join(["@EXPLICIT", *lines, ""]))
        shutil.rmtree(self._prefix, ignore_errors=True)
        command: list[str | Path] = [self._scratch / "micromamba", "create", "--no-rc", "--yes", "--file", listing]
        command += ["--root-prefix", self._scratch / "conda", "--prefix", self._prefix]
        # It would list the environment in the user's ~/.conda.
        self._run("Installing Python and CUDA's compilers", command, {"HOME": str(self._scratch)}, progress)
        self._toolkit.mkdir()
        for name, place in _TOOLKIT.items():
            (self._toolkit / name).symlink_to(self._prefix / place)

    def _install_wheels(self, progress: Progress) -> None:
        options = ["--only-binary", ":all:", f"--requirements={lock_file('stack')}"]
        self._uv("Installing SGLang and PyTorch", options, {}, progress)

    def _build(self, name: str, entry: str, progress: Progress) -> None:
        (listing := self._scratch / f"{name}.txt").write_text(entry)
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
        self._uv(f"Building {name}", options, variables, progress)

    def _tidy(self, progress: Progress) -> None:
        progress("Removing downloads")
        shutil.rmtree(self._scratch, ignore_errors=True)

    @property
    def _scratch(self) -> Path:
        return self._folder / "scratch"

    def _uv(self, what: str, options: Sequence[str], variables: Mapping[str, str], progress: Progress) -> None:
        command: list[str | Path] = ["bash", shipped("setup") / "pip_settings.sh", find_uv_bin(), "pip", "install"]
        command += ["--python", self.python, "--no-deps", "--require-hashes", "--reinstall", *options]
        # A shared cache would hand out a flash-attn that was built for other GPUs.
        cache = {"UV_CACHE_DIR": str(self._scratch / "uv"), "UV_NO_CONFIG": "1"}
        self._run(what, command, {**variables, **cache}, progress)

    def _run(self, what: str, command: Sequence[str | Path], variables: Mapping[str, str], progress: Progress) -> None:
        env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "CONDA_", "MAMBA_"))}
        run_command(what, command, seconds=LONG_SECONDS, env={**env, **variables}, report=reporter(what, progress))

    def _host_variables(self) -> dict[str, str]:
        """Everything that looks for CUDA is led to ours, since the machine's may be of another major version."""
        wheels = self._prefix / f"lib/python{self._pins.python}/site-packages/nvidia"
        parts = [wheels / name for name in (f"cu{release(self._pins.cuda)[0]}", "cudnn", "nccl")]
        libraries = [str(part / "lib") for part in parts]
        return {
            "PATH": f"{self._prefix}/bin:{os.environ.get('PATH', os.defpath)}",
            "CC": f"{self._prefix}/bin/gcc",
            "CXX": f"{self._prefix}/bin/g++",
            "CUDA_HOME": str(self._toolkit),
            "CUDA_PATH": str(self._toolkit),
            # Transformer Engine tries these three before /usr/local/cuda.
            "CUDNN_HOME": str(wheels / "cudnn"),
            "CURAND_HOME": str(parts[0]),
            "NVRTC_HOME": str(parts[0]),
            # Unlike CPATH, this comes after a build's own folders. The wheels hold some headers of a later nvcc.
            "CPLUS_INCLUDE_PATH": ":".join(str(part / "include") for part in [self._toolkit, *parts]),
            "LIBRARY_PATH": ":".join(libraries),
            # The machine's own come last, for the driver.
            "LD_LIBRARY_PATH": ":".join(filter(None, [*libraries, os.environ.get("LD_LIBRARY_PATH")])),
            "PYTHONNOUSERSITE": "1",
        }

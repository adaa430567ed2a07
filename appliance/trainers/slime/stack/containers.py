"""Slime's image under Docker, Podman or Apptainer. It sees the folders that it is given, and no network."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from appliance.errors import InfraError, UserError
from appliance.sandbox.images.reference import parse_reference
from appliance.sandbox.runtime import Mount
from appliance.sandbox.runtimes.launcher import mount_option
from appliance.trainers.slime.stack.mounts import mounts
from appliance.trainers.slime.stack.pins import ImagePins
from appliance.trainers.slime.stack.provider import Requirements, StackCommand
from appliance.trainers.slime.stack.steps import LONG_SECONDS, digest, making, reporter, stack_folder
from appliance.utils.commands import CommandFailed, quick_output, run_command
from appliance.utils.files import new_folder
from appliance.utils.progress import Progress

# The limits on shared memory and processes are far below what Ray and NCCL use. The memory is taken only as needed.
_OPTIONS = (
    "--interactive --rm --pull never --log-driver none --no-healthcheck --label appliance --network none "
    "--hostname localhost --workdir / --security-opt label=disable --shm-size 64g --pids-limit -1"
)
# --contain would shrink /dev/shm to a few MB.
_APPTAINER_OPTIONS = (
    "--cleanenv --no-eval --no-init --no-privs --pid --ipc --net --network none --hostname localhost --pwd / "
    "--no-mount home,cwd,tmp,hostfs,bind-paths"
)
_PROXIES = [spelled(f"{kind}_proxy") for kind in ("http", "https", "ftp", "all") for spelled in (str.lower, str.upper)]
# What a client needs to find its daemon, its storage and its settings.
_CLIENT = ("PATH", "HOME", "USER", "TMPDIR", "DBUS_SESSION_BUS_ADDRESS", "SSH_AUTH_SOCK")
_CLIENT_PREFIXES = ("DOCKER_", "CONTAINER_", "CONTAINERS_", "XDG_", "STORAGE_")
_SECRETS = ("TOKEN", "PASSWORD", "PASSPHRASE", "SECRET", "AUTH_CONFIG")
CDI_FOLDERS = (Path("/etc/cdi"), Path("/var/run/cdi"))
_TOOLKIT = "Install the NVIDIA Container Toolkit"


class _Image(ABC):
    tool: str
    notes: tuple[str, ...] = ()

    def __init__(self, pins: ImagePins, image: str, has_gpus: bool) -> None:
        self._pins, self._has_gpus = pins, has_gpus
        self._image = self.identity = image.strip().removeprefix("docker://") or pins.name
        self._program = shutil.which(self.tool) or self.tool
        self.title = (self._image if image else "Slime's image") + f" under {self.tool.title()}"
        self.repair = f'Set slime.image to an image with the stack of {pins.name}, or slime.stack to "environment".'

    def shares_network(self) -> bool:
        return False

    @abstractmethod
    def obstacle(self) -> tuple[str, str] | None:
        """Why the tool cannot run the image on this machine's GPUs, and the fix."""

    def _needs(self, here: bool, place: Path, host_shared_memory: bool) -> Requirements:
        if obstacle := self.obstacle():
            raise UserError(obstacle[0], f"{obstacle[1]}, or choose another slime.stack.")
        cuda = self._pins.cuda if self._image == self._pins.name else ""
        return Requirements(
            cuda, None if here else (place, self._pins.gib), "" if here else self._image, host_shared_memory
        )

    def _pull(self, arguments: Sequence[str], variables: Mapping[str, str], progress: Progress) -> None:
        what = f"Pulling {self._image}"
        command = [self._program, "pull", *arguments]
        try:
            run_command(
                what, command, seconds=LONG_SECONDS, env={**os.environ, **variables}, report=reporter(what, progress)
            )
        except CommandFailed as error:
            raise InfraError(
                error.cause,
                "Check the network, the free disk space and your login at the registry, then launch again. "
                'slime.image names another image or a mirror, and slime.stack = "environment" needs none.',
            ) from error

    def _inside(self, arguments: Sequence[str], variables: Mapping[str, str]) -> list[str]:
        """Arguments for `env`. Docker and Podman add the user's proxies by themselves."""
        unset = [f"-u{name}" for name in _PROXIES]
        return [*unset, *(f"{name}={value}" for name, value in variables.items()), "python3", *arguments]


class DockerStack(_Image):
    tool = "docker"
    _gpu_options: tuple[str, ...] = ("--gpus=all",)
    _storage = "{{.DockerRootDir}}"
    _rootless = ("{{json .SecurityOptions}}", "rootless")

    def obstacle(self) -> tuple[str, str] | None:
        if self._info(self._storage) is None:
            return f"`{self.tool} info` fails: it is not installed, not running, or closed to you.", "Make it work"
        return self._gpu_obstacle() if self._has_gpus else None

    def needs(self) -> Requirements:
        return self._needs(self._has_image(), Path(self._info(self._storage) or "/"), False)

    def ensure(self, progress: Progress) -> None:
        if not self._has_image():
            name = parse_reference(self._image)
            self._pull([*["--tls-verify=false"] * (name.loopback and self.tool == "podman"), str(name)], {}, progress)

    def command(
        self, arguments: Sequence[str], variables: Mapping[str, str], readable: Sequence[Path], writable: Sequence[Path]
    ) -> StackCommand:
        # All GPUs, even for a command that uses none: it keeps their numbers, and imports need the driver's libraries.
        words = [self._program, "run", *_OPTIONS.split(), "--user", self._user, *self._gpu_options * self._has_gpus]
        words += [word for mount in mounts(readable, writable) for word in ("--mount", mount_option(mount))]
        words += ["--entrypoint", "env", self._image, *self._inside(arguments, variables)]
        client = {name: os.environ[name] for name in os.environ if name in _CLIENT or name.startswith(_CLIENT_PREFIXES)}
        return StackCommand(words, {name: value for name, value in client.items() if not name.endswith(_SECRETS)})

    @cached_property
    def _user(self) -> str:
        """Whoever writes files that belong to us."""
        question, sign = self._rootless
        return "0:0" if sign in (self._info(question) or "") else f"{os.getuid()}:{os.getgid()}"

    def _gpu_obstacle(self) -> tuple[str, str] | None:
        # The daemon serves --gpus through one of these programs.
        if any(map(shutil.which, ("nvidia-container-runtime-hook", "nvidia-cdi-hook"))):
            return None
        return "Docker cannot pass GPUs to a container.", f"{_TOOLKIT} and restart Docker"

    def _has_image(self) -> bool:
        return quick_output(self._program, "image", "inspect", "--format", "{{.Id}}", "--", self._image) is not None

    def _info(self, question: str) -> str | None:
        return quick_output(self._program, "info", "--format", question) or None


class PodmanStack(DockerStack):
    tool = "podman"
    _gpu_options = ("--device=nvidia.com/gpu=all",)
    _storage = "{{.Store.GraphRoot}}"
    _rootless = ("{{.Host.Security.Rootless}}", "true")

    def _gpu_obstacle(self) -> tuple[str, str] | None:
        specs = (path for folder in CDI_FOLDERS for path in folder.glob("*.*") if os.access(path, os.R_OK))
        if any(path.is_file() and b"nvidia.com/gpu" in path.read_bytes() for path in specs):
            return None
        fix = f"{_TOOLKIT} and run `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"
        return "Podman cannot pass GPUs to a container: no CDI file describes them.", fix


class ApptainerStack(_Image):
    tool = "apptainer"

    def obstacle(self) -> tuple[str, str] | None:
        if quick_output(self._program, "--version") is None:
            return "Apptainer is not installed.", "Put `apptainer` on PATH"
        return None

    def needs(self) -> Requirements:
        return self._needs(self._file.exists(), stack_folder(), True)

    def ensure(self, progress: Progress) -> None:
        if self._file.exists():
            return
        name = parse_reference(self._image)
        with making(self._file.parent):
            if self._file.exists():
                return
            with new_folder(self._file.parent) as partial:
                # The unpacked image is too large for /tmp. Layers stay until the end, so that a second try has them.
                layers = stack_folder() / "layers"
                variables = {"APPTAINER_TMPDIR": str(partial), "APPTAINER_CACHEDIR": str(layers)}
                arguments = [*["--no-https"] * name.loopback, str(partial / self._file.name), f"docker://{name}"]
                self._pull(arguments, variables, progress)
            shutil.rmtree(layers, ignore_errors=True)

    def command(
        self, arguments: Sequence[str], variables: Mapping[str, str], readable: Sequence[Path], writable: Sequence[Path]
    ) -> StackCommand:
        words = [self._program, "--silent", "exec", *_APPTAINER_OPTIONS.split(), *["--nv"] * self._has_gpus]
        # The image is read-only, and Unix sockets need a short path.
        words += ["--mount", mount_option(Mount(Path(variables["HOME"], "tmp"), "/tmp", writable=True))]
        words += [word for mount in mounts(readable, writable) for word in ("--mount", mount_option(mount))]
        words += [str(self._file), "env", *self._inside(arguments, variables)]
        path = f"{Path(self._program).parent}:{os.environ.get('PATH', os.defpath)}"
        return StackCommand(words, {"PATH": path, "HOME": variables["HOME"]})

    @property
    def _file(self) -> Path:
        if self._image.startswith("/"):
            if not os.path.exists(self._image):
                raise UserError(f"slime.image is {self._image}, which does not exist.", "Name a SIF file or an image.")
            return Path(self._image)
        return stack_folder() / f"image-{digest(self._image)}" / "image.sif"

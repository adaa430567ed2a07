"""Reading Harbor's task folders."""

import os
import re
import tomllib
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from appliance.errors import UserError
from appliance.records import Judge, Task
from appliance.tasks.formats.columns import check_commands, check_id, check_image, check_workdir
from appliance.tasks.formats.shell import exports, script
from appliance.utils.files import read_bytes, read_text
from appliance.utils.text import one_line

_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
_HERE_DOCUMENT = re.compile(r"""<<-? *['"]?(\w+)['"]?[^\n]*\n.*?^\t*\1$""", re.DOTALL | re.MULTILINE)
# Not indented, so it is not inside a condition, and with no `||` to fall back on.
_DOWNLOAD = re.compile(r"(?!\s|#|if |\[|test |!|.*\|\|)(?:.*?&& *)?(?:curl|wget|git clone) [^|;&]*?https?://([\w.-]+)")
_THIS_MACHINE = re.compile(r"localhost|sandbox|127(?:\.\d+){3}|0\.0\.0\.0")


class _Environment(BaseModel):
    docker_image: str = ""
    workdir: str = ""
    os: str = "linux"
    gpus: int = 0
    env: dict[str, str] = {}
    mcp_servers: list[object] = []
    tpu: object = None
    healthcheck: object = None
    network_mode: str = "public"
    allow_internet: bool = True


class _Agent(BaseModel):
    user: str | int = "root"


class _Verifier(BaseModel):
    timeout_sec: float = Field(default=600, gt=0, le=7 * 86400)
    env: dict[str, str] = {}
    environment_mode: str = "shared"
    environment: object = None
    user: str | int = "root"
    network_mode: str = ""


class _TaskToml(BaseModel):
    environment: _Environment = _Environment()
    agent: _Agent = _Agent()
    verifier: _Verifier = _Verifier()
    steps: list[object] = []


def harbor_id(folder: Path) -> str:
    return os.path.basename(os.path.abspath(folder))


def harbor_task(folder: Path) -> Task:
    """Return the task in a folder. Raises `UserError` if it needs something that sandboxes here lack."""
    folder = Path(os.path.abspath(folder))
    config = _read_task_toml(folder / "task.toml")
    _refuse_unsupported(folder, config)
    _refuse_online_tests(folder, config)
    if not (problem := read_text(folder / "instruction.md", "instruction", limit_mib=4).strip()):
        raise UserError("instruction.md is empty.")
    task = Task(
        id=check_id(harbor_id(folder)),
        problem=problem,
        test_command=script(exports(config.verifier.env), "bash /tests/test.sh"),
        image=check_image(config.environment.docker_image),
        file=folder / "task.toml",
        format="harbor",
        workdir=check_workdir(config.environment.workdir),
        activate=exports(config.environment.env),
        judge=Judge.REWARD_FILE,
        test_timeout=config.verifier.timeout_sec,
        harbor_folder=folder,
    )
    check_commands((task.test_command, task.activate))
    return task


def _read_task_toml(file: Path) -> _TaskToml:
    try:
        return _TaskToml.model_validate(tomllib.loads(read_text(file, "Harbor file", limit_mib=1)))
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"task.toml: {one_line('.'.join(map(str, first['loc'])))}: {first['msg']}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"task.toml is not valid TOML: {one_line(str(error))}.") from None


def _refuse_unsupported(folder: Path, config: _TaskToml) -> None:
    environment = config.environment
    verifier = config.verifier
    has_healthcheck = environment.healthcheck is not None
    variables = environment.env | verifier.env
    unsupported = {
        "multi-step tasks": config.steps,
        "Docker Compose tasks": any(os.path.exists(folder / "environment" / name) for name in _COMPOSE_FILES),
        "tasks with a separate verifier": verifier.environment_mode == "separate" or verifier.environment is not None,
        "tasks with MCP servers": environment.mcp_servers,
        "tasks that need a GPU or a TPU": environment.gpus or environment.tpu is not None,
        "tasks with a healthcheck, which waits for a service that is not started here,": has_healthcheck,
        "tasks for a user other than root": {str(config.agent.user), str(verifier.user)} - {"root", "0"},
        "tasks for a system other than Linux": environment.os.lower() != "linux",
        "tasks that read the host's variables": any("${" in value for value in variables.values()),
    }
    for kind, applies in unsupported.items():
        if applies:
            raise UserError(f"{kind} are not supported.")
    if not environment.docker_image:
        raise UserError(
            "task.toml has no docker_image, and a Dockerfile is not built here. "
            "Build and push the image, and name it as docker_image under [environment]."
        )
    if not os.path.isfile(folder / "tests/test.sh"):
        raise UserError("tests/test.sh is missing.")


def _refuse_online_tests(folder: Path, config: _TaskToml) -> None:
    """Refuse tests that are known to need the network. A public environment is Harbor's default, and shows nothing."""
    environment = config.environment
    verifier = config.verifier
    mode = verifier.network_mode or (environment.network_mode if environment.allow_internet else "no-network")
    if mode == "no-network":
        return
    if verifier.network_mode or mode == "allowlist":
        need = f"its tests ask for the network (network_mode = {one_line(mode)!r})"
    elif host := _download_host(folder / "tests/test.sh"):
        need = f"tests/test.sh downloads from {one_line(host)}"
    else:
        return
    raise UserError(
        f"{need}, and sandboxes are offline. "
        'Put what the tests need into the image, and set network_mode = "no-network" under [verifier].'
    )


def _download_host(test_script: Path) -> str:
    """Return the first other machine from which the script always downloads, if there is one."""
    source = read_bytes(test_script, "test script", limit_mib=64).decode(errors="replace").replace("\r\n", "\n")
    for line in _HERE_DOCUMENT.sub("", source).replace("\\\n", " ").split("\n"):
        found = _DOWNLOAD.match(line)
        if found and not _THIS_MACHINE.fullmatch(found[1]):
            return found[1]
    return ""

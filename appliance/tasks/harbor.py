"""Harbor's task folders."""

import os
import tomllib
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from appliance.errors import UserError
from appliance.files import read_text
from appliance.records import Judge, Task
from appliance.tasks.columns import checked_commands, checked_id, checked_image, checked_workdir
from appliance.tasks.shell import exports, script
from appliance.text import one_line

_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")


class _Environment(BaseModel):
    docker_image: str = ""
    workdir: str = ""
    os: str = "linux"
    gpus: int = 0
    env: dict[str, str] = {}
    mcp_servers: list[object] = []


class _Verifier(BaseModel):
    timeout_sec: float = Field(default=600, gt=0, le=7 * 86400)
    env: dict[str, str] = {}
    environment_mode: str = "shared"
    environment: object = None


class _Config(BaseModel):
    environment: _Environment = _Environment()
    verifier: _Verifier = _Verifier()
    steps: list[object] = []


def harbor_id(folder: Path) -> str:
    return os.path.basename(os.path.abspath(folder))


def harbor_task(folder: Path) -> Task:
    folder = Path(os.path.abspath(folder))
    config = _config(folder / "task.toml")
    _refuse_unsupported(folder, config)
    if not (problem := read_text(folder / "instruction.md", "instruction", limit_mib=4).strip()):
        raise UserError("instruction.md is empty.")
    task = Task(
        id=checked_id(harbor_id(folder)),
        problem=problem,
        test_command=script(exports(config.verifier.env), "bash /tests/test.sh"),
        image=checked_image(config.environment.docker_image),
        file=folder / "task.toml",
        format="harbor",
        workdir=checked_workdir(config.environment.workdir),
        activate=exports(config.environment.env),
        judge=Judge.REWARD_FILE,
        test_timeout=config.verifier.timeout_sec,
        harbor_folder=folder,
    )
    checked_commands((task.test_command, task.activate))
    return task


def _config(file: Path) -> _Config:
    try:
        return _Config.model_validate(tomllib.loads(read_text(file, "Harbor file", limit_mib=1)))
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"task.toml: {one_line('.'.join(map(str, first['loc'])))}: {first['msg']}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"task.toml is not valid TOML: {one_line(str(error))}.") from None


def _refuse_unsupported(folder: Path, config: _Config) -> None:
    environment, verifier = config.environment, config.verifier
    unsupported = {
        "multi-step tasks": config.steps,
        "Docker Compose tasks": any(os.path.exists(folder / "environment" / name) for name in _COMPOSE_FILES),
        "tasks with a separate verifier": verifier.environment_mode == "separate" or verifier.environment is not None,
        "tasks with MCP servers": environment.mcp_servers,
        "tasks that need a GPU": environment.gpus,
        "tasks for a system other than Linux": environment.os.lower() != "linux",
        "tasks that read the host's variables": any("${" in each for each in (environment.env | verifier.env).values()),
    }
    if kind := next((kind for kind, found in unsupported.items() if found), None):
        raise UserError(f"{kind} are not supported.")
    if not environment.docker_image:
        raise UserError(
            "task.toml has no docker_image, and a Dockerfile is not built here. "
            "Build and push the image, and name it as docker_image under [environment]."
        )
    if not os.path.isfile(folder / "tests/test.sh"):
        raise UserError("tests/test.sh is missing.")

"""Finding a registry's credentials where `docker login` and `podman login` leave them.

No message here quotes a file's content or a helper's output, and no exception is chained: either may hold a secret.
"""

import base64
import json
import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from appliance.errors import InfraError, UserError
from appliance.sandbox.images.reference import DOCKER_HUB, Reference, canonical_registry
from appliance.utils.files import read_text

_HUB_SERVER = "https://index.docker.io/v1/"
_HELPER_SECONDS = 60
_FIX = "Repair the file, or remove it and log in again."


@dataclass(frozen=True)
class Credentials:
    source: Path
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)

    def basic(self) -> str:
        return "Basic " + base64.b64encode(f"{self.user}:{self.password}".encode()).decode()


class _Login(BaseModel):
    auth: str | None = None
    username: str | None = None
    password: str | None = None
    identitytoken: str | None = None


class _Config(BaseModel):
    auths: dict[str, _Login] | None = None
    store: str | None = Field(None, alias="credsStore")
    helpers: dict[str, str] | None = Field(None, alias="credHelpers")


def find_credentials(reference: Reference) -> Credentials | None:
    """May run a credential helper, so it blocks."""
    for path in filter(os.path.exists, _files()):
        config = _read(path)
        helpers = {_scope(key): name for key, name in (config.helpers or {}).items()}
        helper = helpers.get(reference.registry, config.store)
        if found := (helper and _from_helper(helper, reference, path)) or _from_file(config, reference, path):
            return found
    return None


def _files() -> list[Path]:
    docker = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker") / "config.json"
    if chosen := os.environ.get("REGISTRY_AUTH_FILE"):
        return [Path(chosen), docker]
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    return [
        docker,
        Path(f"{runtime}/containers/auth.json" if runtime else f"/run/containers/{os.getuid()}/auth.json"),
        Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "containers/auth.json",
    ]


def _read(path: Path) -> _Config:
    try:
        return _Config.model_validate(json.loads(read_text(path, "credentials file", 16).strip() or "{}"))
    except UserError as error:
        problem = error.cause
    except json.JSONDecodeError as error:
        problem = f"{path}, line {error.lineno}: the credentials file is not JSON."
    except (ValidationError, RecursionError):
        problem = f"{path} does not have the form that `docker login` writes."
    raise InfraError(problem, _FIX)


def _scope(key: str) -> str:
    """Docker's keys may be URLs, whose path means nothing. Podman's may name a namespace."""
    _, scheme, rest = key.rpartition("://")
    host, _, namespace = rest.partition("/")
    return f"{canonical_registry(host)}/{'' if scheme else namespace}".rstrip("/")


def _from_file(config: _Config, reference: Reference, path: Path) -> Credentials | None:
    name = f"{reference.registry}/{reference.repository}/"
    logins = [(_scope(key), login) for key, login in (config.auths or {}).items()]
    for scope, login in sorted(logins, key=lambda pair: -len(pair[0])):
        if name.startswith(f"{scope}/") and (login.auth or login.password or login.identitytoken):
            user, password = _decoded(login.auth, scope, path) if login.auth else (login.username, login.password)
            return Credentials(path, user or "", password or "", login.identitytoken or "")
    return None


def _decoded(auth: str, scope: str, path: Path) -> tuple[str, str]:
    try:
        user, password = base64.b64decode(auth + "==").decode().split(":", 1)
    except ValueError:
        raise InfraError(f"{path}: the auth of {scope} is not USER:PASSWORD in base64.", _FIX) from None
    # `echo USER:PASSWORD | base64` leaves a line end.
    return user, password.rstrip("\r\n")


def _from_helper(helper: str, reference: Reference, path: Path) -> Credentials | None:
    if not re.fullmatch(r"[\w.-]+", helper):
        raise InfraError(f"{path}: a credential helper's name is not a plain word.", _FIX)
    program = f"docker-credential-{helper}"
    server = _HUB_SERVER if reference.registry == DOCKER_HUB else reference.registry
    try:
        done = subprocess.run([program, "get"], input=server.encode(), capture_output=True, timeout=_HELPER_SECONDS)
        if done.returncode == 0:
            answer = json.loads(done.stdout)
            user, secret = str(answer["Username"]), str(answer["Secret"])
            found = Credentials(path, identity_token=secret) if user == "<token>" else Credentials(path, user, secret)
            return found if secret else None
        if b"credentials not found" in (done.stdout + done.stderr).lower():
            return None
        problem = f"exited with status {done.returncode}"
    except OSError as error:
        problem = f"cannot be run ({error.strerror})"
    except subprocess.TimeoutExpired:
        problem = f"gave no answer in {_HELPER_SECONDS} s"
    except (ValueError, KeyError, TypeError):
        problem = "gave an answer that cannot be read"
    raise InfraError(
        f"The credential helper {program} {problem}.",
        f"Make `echo {server} | {program} get` work, or take the helper out of {path}.",
    )

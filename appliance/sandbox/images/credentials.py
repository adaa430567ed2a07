"""Finds a registry's credentials where `docker login` and `podman login` leave them.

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
    """A login to a registry, and the file in which it was found."""

    source: Path
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)

    def basic(self) -> str:
        """Return the value of an `Authorization` header for this user and password."""
        return "Basic " + base64.b64encode(f"{self.user}:{self.password}".encode()).decode()


class _Login(BaseModel):
    auth: str | None = None
    username: str | None = None
    password: str | None = None
    identitytoken: str | None = None


class _CredentialsFile(BaseModel):
    auths: dict[str, _Login] | None = None
    store: str | None = Field(None, alias="credsStore")
    helpers: dict[str, str] | None = Field(None, alias="credHelpers")


def find_credentials(reference: Reference) -> Credentials | None:
    """Return the user's login for an image, if any. This blocks, since it may run a credential helper."""
    for path in filter(os.path.exists, _candidate_files()):
        config = _read(path)
        helpers = {_scope(key): name for key, name in (config.helpers or {}).items()}
        helper = helpers.get(reference.registry, config.store)
        from_helper = _from_helper(helper, reference, path) if helper else None
        if credentials := from_helper or _from_file(config, reference, path):
            return credentials
    return None


def _candidate_files() -> list[Path]:
    docker = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker") / "config.json"
    if chosen := os.environ.get("REGISTRY_AUTH_FILE"):
        return [Path(chosen), docker]
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    return [
        docker,
        Path(f"{runtime}/containers/auth.json" if runtime else f"/run/containers/{os.getuid()}/auth.json"),
        Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "containers/auth.json",
    ]


def _read(path: Path) -> _CredentialsFile:
    try:
        return _CredentialsFile.model_validate(json.loads(read_text(path, "credentials file", 16).strip() or "{}"))
    except UserError as error:
        problem = error.cause
    except json.JSONDecodeError as error:
        problem = f"{path}, line {error.lineno}: the credentials file is not JSON."
    except (ValidationError, RecursionError):
        problem = f"{path} does not have the form that `docker login` writes."
    raise InfraError(problem, _FIX)


def _scope(key: str) -> str:
    """Return the registry and namespace to which a key in the file applies.

    Docker's keys may be URLs, whose path means nothing. Podman's may name a namespace.
    """
    _, scheme, rest = key.rpartition("://")
    host, _, namespace = rest.partition("/")
    return f"{canonical_registry(host)}/{'' if scheme else namespace}".rstrip("/")


def _from_file(config: _CredentialsFile, reference: Reference, path: Path) -> Credentials | None:
    name = f"{reference.registry}/{reference.repository}/"
    logins = [(_scope(key), login) for key, login in (config.auths or {}).items()]
    for scope, login in sorted(logins, key=lambda pair: -len(pair[0])):
        if name.startswith(f"{scope}/") and (login.auth or login.password or login.identitytoken):
            user, password = _decode_auth(login.auth, scope, path) if login.auth else (login.username, login.password)
            return Credentials(path, user or "", password or "", login.identitytoken or "")
    return None


def _decode_auth(auth: str, scope: str, path: Path) -> tuple[str, str]:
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
        result = subprocess.run([program, "get"], input=server.encode(), capture_output=True, timeout=_HELPER_SECONDS)
        if result.returncode == 0:
            answer = json.loads(result.stdout)
            user = str(answer["Username"])
            secret = str(answer["Secret"])
            if not secret:
                return None
            return Credentials(path, identity_token=secret) if user == "<token>" else Credentials(path, user, secret)
        if b"credentials not found" in (result.stdout + result.stderr).lower():
            return None
        problem = f"exited with status {result.returncode}"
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

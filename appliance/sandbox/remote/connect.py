"""Chooses the transport to other machines, and the Python that runs it."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

from appliance.errors import UserError
from appliance.install.extras import extra_python
from appliance.install.find_python import RAY_PYTHON, named_python, python_with
from appliance.recipe.schema import SandboxConfig
from appliance.sandbox.remote.bundles import code_bundle
from appliance.sandbox.remote.pool import WorkerPool
from appliance.sandbox.remote.swerex_transport import TOKEN_VARIABLE
from appliance.utils.paths import PACKAGE
from appliance.utils.progress import Progress

# Run as a file, the Ray transport would find our modules, such as `runtime`, ahead of the cluster's own.
_AS_SCRIPT = "import runpy, sys; del sys.argv[0], sys.path[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


@asynccontextmanager
async def connect_workers(
    settings: SandboxConfig, ray: str, scratch: Path, progress: Progress
) -> AsyncIterator[WorkerPool]:
    """Start workers behind the SWE-ReX servers, or else on the Ray cluster at `ray`, and yield their pool."""
    code = await asyncio.to_thread(code_bundle, scratch)
    pool = WorkerPool(code, settings.model_dump_json(exclude={"swerex"}).encode())
    if settings.swerex:
        command = await asyncio.to_thread(_swerex_command, settings.swerex, progress)
        if url := _unencrypted_server(settings.swerex):
            pool.report(f"{url} is not HTTPS, so its token and the tasks travel in the clear.")
    else:
        python = await asyncio.to_thread(_ray_python)
        command = [str(python), "-c", _AS_SCRIPT, str(PACKAGE / "sandbox/remote/ray_transport.py"), ray]
    variables = {"RAY_USAGE_STATS_ENABLED": "0", **os.environ}
    async with pool.run_transport(command, variables, scratch / "transport.log", progress):
        yield pool


def _unencrypted_server(entries: list[str]) -> str:
    """Return the first server that is reached by plain HTTP beyond loopback, or an empty string."""
    for url in map(urlsplit, entries):
        if url.scheme == "http" and url.hostname not in ("127.0.0.1", "localhost", "::1"):
            return url.geturl()
    return ""


def _ray_python() -> Path:
    """Return the cluster's own Python. Ray admits only its own version, under its own version of Python."""
    python = named_python(RAY_PYTHON) or python_with("ray")
    if not python or not os.access(python, os.X_OK):
        raise UserError(
            f"{python} is not a program." if python else "cluster.address is set, but no python3 on PATH has Ray.",
            f"Launch on a node of the cluster, and set {RAY_PYTHON} to the Python that runs Ray there.",
        )
    return python


def _swerex_command(entries: list[str], progress: Progress) -> list[str]:
    servers = [entry for entry in dict.fromkeys(entries) if entry.startswith("http")]
    rented = sum(int(entry.partition(":")[2] or 1) for entry in entries if entry.startswith("modal"))
    if servers and not os.environ.get(TOKEN_VARIABLE, "").strip():
        raise UserError(f"sandbox.swerex is set, but {TOKEN_VARIABLE} is not.", "Set it to the servers' --auth-token.")
    python = extra_python("modal", progress) if rented else sys.executable
    modal_machines = [f"modal-{number}" for number in range(1, rented + 1)]
    return [str(python), "-P", "-m", "appliance.sandbox.remote.swerex_transport", *servers, *modal_machines]

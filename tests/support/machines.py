"""Other machines on this one: real SWE-ReX servers and a real Ray cluster, each node with a state folder of its own."""

import os
import secrets
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from appliance.install.bubblewrap import find_bubblewrap
from tests.support.commands import until


def own_network():
    """The words that give a command a network of loopback alone, in which sandboxes can still start."""
    return [str(find_bubblewrap()), "--dev-bind", "/", "/", "--unshare-net", "--unshare-uts", "--hostname", "localhost"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


def kill_all_of(process):
    with suppress(psutil.NoSuchProcess):
        for each in [top := psutil.Process(process.pid), *top.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def _started(command, home, variables):
    home.mkdir(parents=True, exist_ok=True)
    with (home / "server.log").open("ab") as log:
        environment = os.environ | {"APPLIANCE_HOME": str(home), "PYTHONUNBUFFERED": "1"} | variables
        return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd="/")


@contextmanager
def swerex_server(home, token, **variables):
    port = free_port()
    command = [sys.executable, "-m", "swerex", "--host", "127.0.0.1", "--port", str(port), "--auth-token", token]
    server = _started(command, home, variables)
    try:
        until(lambda: listens(port), "the SWE-ReX server")
        yield f"http://127.0.0.1:{port}", server
    finally:
        kill_all_of(server)


@contextmanager
def ray_cluster(folder, workers, python=sys.executable, gpus=0, **variables):
    """Yields the processes of the head and the workers. It sets the variables that lead to it."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray is started only in a network namespace."
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(16), RAY_USAGE_STATS_ENABLED="0")
    os.environ.update(APPLIANCE_RAY_PYTHON=str(python), RAY_TMPDIR=str(folder))
    start = [python, "-m", "ray.scripts.scripts", "start", "--block", "--node-ip-address=127.0.0.1"]
    start += [f"--num-cpus={1 + 2 * gpus}", f"--num-gpus={gpus}", f"--object-store-memory={100 << 20}"]
    nodes = []
    try:
        for number, words in enumerate(
            [["--head", "--include-dashboard=false"], *[["--address=127.0.0.1:6379"]] * workers]
        ):
            ports = [f"--min-worker-port={11000 + 1000 * number}", f"--max-worker-port={11999 + 1000 * number}"]
            nodes.append(_started([*start, *words, *ports], home := Path(folder, f"node{number}"), variables))
            log, node = (home / "server.log").read_text, nodes[-1]
            with suppress(AssertionError):
                until(lambda log=log, node=node: "Ray runtime started" in log() or node.poll(), "a node of Ray", 120)
            assert node.poll() is None and "Ray runtime started" in log(), log()
        yield nodes
    finally:
        for node in nodes:
            kill_all_of(node)

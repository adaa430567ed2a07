"""The transport over Ray: one actor on each CPU node holds a worker.

It runs in the cluster's own Python, as `python ray_transport.py ADDRESS SOCKET`, so it imports nothing of ours. All
bytes travel as calls of those actors, so we open no port, and Ray's own authentication covers them.
"""

from __future__ import annotations

import ipaddress
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_CHUNK = 1 << 20
_POLL_SECONDS = 5
_RETRY_SECONDS = 60
_CHECK_SECONDS = 120
OPEN_CLUSTER = (
    "The Ray node {} lies beyond loopback and asks for no token, so anyone who can reach it can run code on it."
)
OPEN_CLUSTER_FIX = "Start every node with RAY_AUTH_MODE=token, and set the same here."


class WorkerActor:
    """A Ray actor that runs a worker, and exposes its standard input and output."""

    def __init__(self, bootstrap: str) -> None:
        # The worker ends when its input closes, and so with this actor.
        self._worker = subprocess.Popen(
            [sys.executable, "-I", "-c", bootstrap], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def write(self, data: bytes) -> None:
        assert self._worker.stdin
        self._worker.stdin.write(data)
        self._worker.stdin.flush()

    def read(self) -> bytes:
        assert self._worker.stdout
        return os.read(self._worker.stdout.fileno(), _CHUNK)


def open_node(nodes: list[dict[str, Any]]) -> str:
    """Return the address of a node that others can reach without a token, or an empty string.

    In older Ray, such a node takes any client.
    """
    reachable = [node for node in nodes if node["Alive"] and not _is_loopback(node["NodeManagerAddress"])]
    asked = [_remote_on(node)(lambda: os.environ.get("RAY_AUTH_MODE", "")).remote() for node in reachable]
    modes = zip(reachable, ray.get(asked, timeout=_CHECK_SECONDS))  # noqa: B905 (The cluster's Python may be 3.9.)
    return next((node["NodeManagerAddress"] for node, mode in modes if mode.lower() != "token"), "")


def _remote_on(node: dict[str, Any], **options: Any) -> Any:
    """Return a `ray.remote` that runs on `node`. It reserves no core, so Slime can still be placed there."""
    place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=place, **options)


def _nodes(cpu_nodes_only: bool) -> list[dict[str, Any]]:
    """Return the live nodes that have cores. `cpu_nodes_only` leaves out the head and the nodes with GPUs."""
    excluded = {"GPU", "node:__internal_head__"} if cpu_nodes_only else set()
    alive = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    return [node for node in alive if not excluded & node["Resources"].keys()]


def _relay_node(node: dict[str, Any], path: str) -> None:
    """Start a worker on a node, and relay bytes between it and the pool's socket at `path` until either ends."""

    def send_to_worker() -> None:
        with suppress(Exception):
            while data := connection.recv(_CHUNK):
                ray.get(actor.write.remote(data))
        ray.kill(actor)

    if address := open_node([node]):
        print(OPEN_CLUSTER.format(address), "It gets no sandboxes.", file=sys.stderr)
        time.sleep(_RETRY_SECONDS)
        return
    bootstrap = Path(__file__).with_name("bootstrap.py").read_text()
    actor = _remote_on(node, max_concurrency=2)(WorkerActor).remote(bootstrap)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        connection.sendall(f"{node['NodeManagerAddress']} (node {node['NodeID'][:8]})\n".encode())
        threading.Thread(target=send_to_worker, daemon=True).start()
        with suppress(Exception):
            while data := ray.get(actor.read.remote()):
                connection.sendall(data)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
    time.sleep(_RETRY_SECONDS)


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return address == "localhost"


def _exit_when_input_closes() -> None:
    sys.stdin.read()
    ray.shutdown()
    os._exit(0)


def main(address: str, path: str) -> None:
    threading.Thread(target=_exit_when_input_closes, daemon=True).start()
    # Ray prints too, and this line is for the supervisor alone.
    answer = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        ray.init(address=address, log_to_driver=False)
    except Exception as error:
        print(f"Cannot join the Ray cluster at {address}:", *str(error).split(), file=answer)
        return
    if unguarded := open_node(ray.nodes()):
        print(OPEN_CLUSTER.format(unguarded), OPEN_CLUSTER_FIX, file=answer)
        return
    # Decided once, so that losing the CPU nodes does not move model-written code to the trainer's nodes.
    cpu_nodes_only = bool(_nodes(cpu_nodes_only=True))
    print(len(_nodes(cpu_nodes_only)), file=answer)
    relays: dict[str, threading.Thread] = {}
    while True:
        for node in _nodes(cpu_nodes_only):
            node_id = node["NodeID"]
            if node_id not in relays or not relays[node_id].is_alive():
                relays[node_id] = threading.Thread(target=_relay_node, args=(node, path), daemon=True)
                relays[node_id].start()
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    main(*sys.argv[1:])

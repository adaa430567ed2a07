"""`python ray_transport.py ADDRESS SOCKET`, in the cluster's own Python: one actor on each CPU worker holds a station.

All bytes travel as calls of those actors, so we open no port, and Ray's own authentication covers them.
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
_LOOK_SECONDS, _RETRY_SECONDS = 5, 60
_CHECK_SECONDS = 120
OPEN_CLUSTER = (
    "The Ray node {} lies beyond loopback and asks for no token, so anyone who can reach it can run code on it."
)
OPEN_CLUSTER_FIX = "Start every node with RAY_AUTH_MODE=token, and set the same here."


class Holder:
    def __init__(self, bootstrap: str) -> None:
        # The station ends when its input closes, and so with this actor.
        self._station = subprocess.Popen([sys.executable, "-I", "-c", bootstrap], stdin=-1, stdout=-1)

    def write(self, data: bytes) -> None:
        assert self._station.stdin
        self._station.stdin.write(data)
        self._station.stdin.flush()

    def read(self) -> bytes:
        assert self._station.stdout
        return os.read(self._station.stdout.fileno(), _CHUNK)


def open_node(nodes: list[dict[str, Any]]) -> str:
    """The address of one that others can reach without a token. In older Ray, such a node takes any client."""
    far = [node for node in nodes if node["Alive"] and not _is_loopback(node["NodeManagerAddress"])]
    asked = [_placed_on(node)(lambda: os.environ.get("RAY_AUTH_MODE", "")).remote() for node in far]
    modes = zip(far, ray.get(asked, timeout=_CHECK_SECONDS))  # noqa: B905 (The cluster's Python may be 3.9.)
    return next((node["NodeManagerAddress"] for node, mode in modes if mode.lower() != "token"), "")


def _placed_on(node: dict[str, Any], **options: Any) -> Any:
    """It reserves no core, so Slime can still be placed on a node that also runs sandboxes."""
    place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=place, **options)


def _nodes(workers_only: bool) -> list[dict[str, Any]]:
    """Workers are the nodes without GPUs, other than the head."""
    barred = {"GPU", "node:__internal_head__"} if workers_only else set()
    alive = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    return [node for node in alive if not barred & node["Resources"].keys()]


def _carry(node: dict[str, Any], path: str) -> None:
    def downwards() -> None:
        with suppress(Exception):
            while data := line.recv(_CHUNK):
                ray.get(holder.write.remote(data))
        ray.kill(holder)

    if address := open_node([node]):
        print(OPEN_CLUSTER.format(address), "It gets no sandboxes.", file=sys.stderr)
        time.sleep(_RETRY_SECONDS)
        return
    holder = _placed_on(node, max_concurrency=2)(Holder).remote(Path(__file__).with_name("bootstrap.py").read_text())
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(path)
        line.sendall(f"{node['NodeManagerAddress']} (node {node['NodeID'][:8]})\n".encode())
        threading.Thread(target=downwards, daemon=True).start()
        with suppress(Exception):
            while data := ray.get(holder.read.remote()):
                line.sendall(data)
        with suppress(OSError):
            line.shutdown(socket.SHUT_RDWR)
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
    # Decided once, so that losing the workers does not move model-written code to the trainer's nodes.
    workers_only = bool(_nodes(workers_only=True))
    print(len(_nodes(workers_only)), file=answer)
    carried: dict[str, threading.Thread] = {}
    while True:
        for node in _nodes(workers_only):
            if node["NodeID"] not in carried or not carried[node["NodeID"]].is_alive():
                carried[node["NodeID"]] = threading.Thread(target=_carry, args=(node, path), daemon=True)
                carried[node["NodeID"]].start()
        time.sleep(_LOOK_SECONDS)


if __name__ == "__main__":
    main(*sys.argv[1:])

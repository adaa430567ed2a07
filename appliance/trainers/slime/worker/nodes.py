"""Joining a Ray cluster that exists, and reaching the driver's node from the others."""

import json
import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from appliance.errors import UserError
from appliance.sandbox.remote.ray_transport import OPEN_CLUSTER, OPEN_CLUSTER_FIX, open_node
from appliance.trainers.settings import SlimeSettings

_CHECK_SECONDS = 300
_T = TypeVar("_T")


def join(arguments: Namespace) -> None:
    settings: SlimeSettings = arguments.appliance
    ray.init(
        address=settings.cluster, runtime_env={"env_vars": {name: os.environ[name] for name in settings.variables}}
    )
    if address := open_node(ray.nodes()):
        raise UserError(OPEN_CLUSTER.format(address), OPEN_CLUSTER_FIX)
    arguments.driver_node = ray.get_runtime_context().get_node_id()
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    _check_size(arguments, nodes)
    shared = [arguments.hf_checkpoint, arguments.ref_load, f"{settings.folder}/trainer.json"]
    _check_folders(nodes, [*shared, *os.environ["PYTHONPATH"].split(":")])
    # Neither the router nor an engine can ask Slime for a key. So there is no router, and engines stay on loopback.
    group = {"worker_type": "regular", "num_gpus": arguments.rollout_num_gpus, "overrides": {"host": "127.0.0.1"}}
    arguments.sglang_router_ip, arguments.sglang_config = "", f"{settings.folder}/engines.json"
    engines = {"sglang": [{"name": "default", "update_weights": True, "server_groups": [group]}]}
    Path(arguments.sglang_config).write_text(json.dumps(engines))


def on_driver(arguments: Namespace, work: Callable[[], _T]) -> _T:
    """The supervisor's socket and the file of metrics are only there."""
    if not arguments.appliance.cluster:
        return work()
    result: _T = ray.get(_on(arguments.driver_node, work))
    return result


def _on(node: str, work: Callable[[], object]) -> Any:
    place = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=place)(lambda: work()).remote()


def _check_size(arguments: Namespace, nodes: list[dict[str, Any]]) -> None:
    """Slime would wait for ever."""
    each = arguments.num_gpus_per_node
    wanted = arguments.actor_num_nodes + arguments.rollout_num_gpus // each
    if odd := next((node for node in nodes if node["Resources"]["GPU"] != each), None):
        cause = f"The node {odd['NodeManagerAddress']} has {odd['Resources']['GPU']:g} GPUs, and this one {each}."
        raise UserError(cause, "Give all GPU nodes of the cluster the same number.")
    if len(nodes) < wanted or sum(node["Resources"].get("CPU", 0) >= each for node in nodes) < wanted:
        raise UserError(
            f"The run needs {wanted} nodes with {each} GPUs and CPUs, and the cluster has {len(nodes)} with GPUs.",
            "Add nodes, or lower cluster.train_nodes or cluster.serve_nodes.",
        )


def _check_folders(nodes: list[dict[str, Any]], paths: list[str]) -> None:
    # Defined here, it travels whole, and so runs even on a node that cannot import this file.
    def lacking() -> list[str]:
        return [path for path in paths if not os.path.exists(path)]

    answers = ray.get([_on(node["NodeID"], lacking) for node in nodes], timeout=_CHECK_SECONDS)
    for node, lacks in zip(nodes, answers, strict=True):
        if lacks:
            raise UserError(
                f"The node {node['NodeManagerAddress']} does not see {lacks[0]}.",
                "Put APPLIANCE_HOME and HF_HOME on a file system that all GPU nodes mount at the same path.",
            )

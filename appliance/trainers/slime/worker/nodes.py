"""Training across nodes: joining an existing Ray cluster, and reaching the driver's node from the others."""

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
from appliance.trainers.slime.worker.settings import SlimeSettings

_CHECK_SECONDS = 300
_T = TypeVar("_T")


def join_cluster(arguments: Namespace) -> None:
    """Connect to the cluster, check that the run fits it, and adapt Slime's arguments to it."""
    settings: SlimeSettings = arguments.appliance
    variables = {name: os.environ[name] for name in settings.variables}
    ray.init(address=settings.cluster, runtime_env={"env_vars": variables})
    if address := open_node(ray.nodes()):
        raise UserError(OPEN_CLUSTER.format(address), OPEN_CLUSTER_FIX)
    arguments.driver_node = ray.get_runtime_context().get_node_id()
    gpu_nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    _check_size(arguments, gpu_nodes)
    shared_paths = [arguments.hf_checkpoint, arguments.ref_load, f"{settings.folder}/trainer.json"]
    shared_paths += os.environ["PYTHONPATH"].split(":")
    _check_shared_paths(gpu_nodes, shared_paths)
    _keep_engines_on_loopback(arguments)


def run_on_driver_node(arguments: Namespace, work: Callable[[], _T]) -> _T:
    """Call `work` on the driver's node, which alone has the supervisor's socket and the file of metrics."""
    if not arguments.appliance.cluster:
        return work()
    result: _T = ray.get(_submit(arguments.driver_node, work))
    return result


def _submit(node_id: str, work: Callable[[], object]) -> Any:
    """Start `work` as a Ray task on one node, and return the reference to its result."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=strategy)(lambda: work()).remote()


def _keep_engines_on_loopback(arguments: Namespace) -> None:
    """Tell Slime to start no router, and to bind each engine to loopback. Slime can give neither of them a key."""
    group = {"worker_type": "regular", "num_gpus": arguments.rollout_num_gpus, "overrides": {"host": "127.0.0.1"}}
    config = {"sglang": [{"name": "default", "update_weights": True, "server_groups": [group]}]}
    arguments.sglang_router_ip = ""
    arguments.sglang_config = f"{arguments.appliance.folder}/engines.json"
    Path(arguments.sglang_config).write_text(json.dumps(config))


def _check_size(arguments: Namespace, nodes: list[dict[str, Any]]) -> None:
    """Refuse a cluster that is too small or uneven, on which Slime would wait for ever."""
    per_node = arguments.num_gpus_per_node
    for node in nodes:
        gpus = node["Resources"]["GPU"]
        if gpus != per_node:
            raise UserError(
                f"The node {node['NodeManagerAddress']} has {gpus:g} GPUs, and this one {per_node}.",
                "Give all GPU nodes of the cluster the same number.",
            )
    needed = arguments.actor_num_nodes + arguments.rollout_num_gpus // per_node
    usable = [node for node in nodes if node["Resources"].get("CPU", 0) >= per_node]
    if len(usable) < needed:
        raise UserError(
            f"The run needs {needed} nodes with {per_node} GPUs and CPUs, and the cluster has {len(nodes)} with GPUs.",
            "Add nodes, or lower cluster.train_nodes or cluster.serve_nodes.",
        )


def _check_shared_paths(nodes: list[dict[str, Any]], paths: list[str]) -> None:
    # Ray pickles a nested function by value, so this runs even on a node that cannot import this module.
    def missing_paths() -> list[str]:
        return [path for path in paths if not os.path.exists(path)]

    answers = ray.get([_submit(node["NodeID"], missing_paths) for node in nodes], timeout=_CHECK_SECONDS)
    for node, missing in zip(nodes, answers, strict=True):
        if missing:
            raise UserError(
                f"The node {node['NodeManagerAddress']} does not see {missing[0]}.",
                "Put APPLIANCE_HOME and HF_HOME on a file system that all GPU nodes mount at the same path.",
            )

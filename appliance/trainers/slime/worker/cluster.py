"""Slime's building blocks on Ray: the engines and the training ranks."""

import os
import secrets
import shlex
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import ray
from slime.ray.placement_group import create_placement_groups, create_rollout_manager, create_training_models
from slime.utils.logging_utils import init_tracking
from slime.utils.misc import Box

from appliance.trainers.protocol import Command
from appliance.trainers.slime.worker import metrics, nodes
from appliance.trainers.slime.worker.hooks import rows_of
from appliance.trainers.slime.worker.relay import connect_auth_proxy, start_auth_proxy

# Only batches pass through it, and Ray would take a third of the memory.
_OBJECT_STORE_BYTES = 1 << 30


class SlimeCluster:
    def __init__(self, arguments: Namespace) -> None:
        """Starts the engines, which hold the original model until the first `send_weights`."""
        self._arguments = arguments
        self._sockets = Path(arguments.appliance.sockets)
        (nodes.join if arguments.appliance.cluster else _start_private_ray)(arguments)
        self._groups = create_placement_groups(arguments)
        init_tracking(arguments)
        self._manager, _ = create_rollout_manager(arguments, self._groups["rollout"])
        self._sent = 0

    def start_training(self) -> int:
        """Returns the iteration that Megatron restored, or 0 if it began from the original model."""
        self._ranks, _ = create_training_models(self._arguments, self._groups, self._manager)
        # Slime loads the reference model last and leaves it in place, and would send that to the engines.
        ray.get([rank._switch_model.remote("actor") for rank in self._ranks._actor_handlers])
        return max(0, int(self._arguments.start_rollout_id) - 1)

    def engines(self) -> list[int]:
        """Their ports on our own loopback."""
        handles = ray.get(self._manager.get_updatable_engines_and_lock.remote())[0]
        if not self._arguments.appliance.cluster:
            return list(ray.get([handle.__ray_call__.remote(lambda engine: engine.server_port) for handle in handles]))
        secret = secrets.token_bytes(32)
        doors = ray.get([handle.__ray_call__.remote(_door_of, secret) for handle in handles])
        return [connect_auth_proxy(host, door, secret) for host, door in doors]

    def train(self, order: Command) -> dict[str, float]:
        parts = rows_of(self._arguments, order)
        shares = [ray.get(box.inner) for box in ray.get(self._manager.generate.remote(order.step))]
        # Slime would divide each update's loss by its padded size.
        sizes = {"global_batch_sizes": [order.denominator / len(parts)] * len(parts)}
        if order.sum_tokens:
            # These divide each episode's sum. Slime's own token mean would miss the episodes that were left out.
            shares = [share | {"rollout_mask_sums": share["rollout_mask_sums"] * 0 + 1} for share in shares]
        ray.get(self._ranks.async_train(order.step, [Box(ray.put(share | sizes)) for share in shares]))
        return metrics.collect(self._sockets, parts, order.denominator, order.sum_tokens)

    def send_weights(self) -> str:
        """Returns the engines' label for them."""
        self._ranks.update_weights()
        self._sent += 1
        return str(self._sent)

    def save(self, iteration: int) -> None:
        self._ranks.save_model(iteration, force_sync=True)


def _start_private_ray(arguments: Namespace) -> None:
    gpus = arguments.actor_num_gpus_per_node + arguments.rollout_num_gpus
    # Ray would put its workers behind every other process, and sandboxes can keep all cores busy.
    os.environ.setdefault("RAY_worker_niceness", "0")
    # It would kill the trainer for memory that sandboxes have taken.
    os.environ.setdefault("RAY_memory_monitor_refresh_ms", "0")
    ray.init(
        address="local",
        _node_ip_address="127.0.0.1",
        _temp_dir=arguments.appliance.sockets,
        include_dashboard=False,
        # Ray hands the path to a shell as it is.
        runtime_env={"py_executable": shlex.quote(sys.executable)},
        # These are only for placement: Slime wants one for each GPU and two more, or it waits for ever.
        num_cpus=gpus + 2,
        num_gpus=gpus,
        object_store_memory=min(_OBJECT_STORE_BYTES, _free_bytes("/dev/shm") // 2),
    )


def _door_of(engine: Any, secret: bytes) -> tuple[str, int]:
    """Runs in the engine's actor."""
    host = ray.util.get_node_ip_address()
    return host, start_auth_proxy(host, engine.server_port, secret)


def shut_down() -> None:
    """Ended by a signal instead, each of Ray's processes would leave a stack trace at the end of the log."""
    ray.shutdown()


def _free_bytes(path: str) -> int:
    found = os.statvfs(path)
    return found.f_bavail * found.f_frsize

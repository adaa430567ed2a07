"""Our loop: poll, train, send weights. Episodes go on meanwhile, so it is asynchronous without being clever."""

import socket
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from appliance.errors import InfraError, UserError
from appliance.trainers.settings import BridgeSettings
from appliance.trainers.slime.checkpoints import Checkpoint, Checkpoints
from appliance.trainers.slime.cluster import Cluster, shut_down
from appliance.trainers.slime.flags import parsed
from appliance.trainers.slime.probe import expect, probe
from appliance.trainers.slime.relay import start_relay
from appliance.trainers.wire import Supervisor


def drive(settings: BridgeSettings, flags: Sequence[str], supervisor: Supervisor) -> None:
    try:
        _follow_orders(settings, flags, supervisor)
    finally:
        shut_down()


def _follow_orders(settings: BridgeSettings, flags: Sequence[str], supervisor: Supervisor) -> None:
    checkpoints = Checkpoints(Path(settings.folder), settings.keep_checkpoints)
    last = checkpoints.newest()
    step, iteration = (last.step, last.iteration) if last else (0, 0)
    load = ["--load", str(checkpoints.path(last))] if last and iteration else []
    port = _free_port()
    arguments = parsed([*flags, *load, "--sglang-router-port", str(port)])
    arguments.appliance = settings
    layout = {
        "slime.tensor_parallel": arguments.tensor_model_parallel_size,
        "slime.expert_parallel": arguments.expert_model_parallel_size,
    }
    if last and iteration and last.layout != layout:
        words = " ".join(f"{key}={value}" for key, value in last.layout.items())
        raise UserError(
            f"The optimizer's state of step {step} loads only with {words}.",
            f"`appliance resume {Path(settings.folder).name} {words}`",
        )
    cluster = Cluster(arguments)
    if (restored := cluster.start_training()) != iteration:
        raise InfraError(f"Megatron was to restore step {iteration}, but is at step {restored}.")
    ask = partial(probe, cluster.engines(), settings.context)
    wanted = last.probe if last else ask()
    label = cluster.send_weights()
    origin = f"the checkpoint of step {step}" if iteration else "the converted model"
    expect(wanted, answer := ask(), f"The weights of {origin} reached the engines changed")
    start_relay(f"{settings.sockets}/engine.sock", "127.0.0.1", port)
    supervisor.hello(f"unix:{settings.sockets}/engine.sock", step, label, [])

    while (order := supervisor.poll()).kind != "stop":
        if order.kind == "train":
            supervisor.trained(order.step, cluster.train(order))
            iteration = order.step
            while not supervisor.may_update(order.step):
                continue
            label, answer = cluster.send_weights(), ask()
            supervisor.updated(order.step, label)
        elif order.kind == "save":
            checkpoint = Checkpoint(order.step, iteration, answer, layout)
            checkpoints.save(checkpoint, partial(cluster.save, iteration))
            supervisor.saved(order.step, str(checkpoints.path(checkpoint)))


def _free_port() -> int:
    with socket.socket() as probing:
        probing.bind(("127.0.0.1", 0))
        return int(probing.getsockname()[1])

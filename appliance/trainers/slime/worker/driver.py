"""Our loop: poll, train, send weights. Episodes go on meanwhile, so it is asynchronous without being clever."""

import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from slime.utils.http_utils import find_available_port

from appliance.errors import InfraError
from appliance.trainers.protocol import SupervisorClient
from appliance.trainers.settings import SlimeSettings
from appliance.trainers.slime.worker.checkpoints import CheckpointFolder, SlimeCheckpoint
from appliance.trainers.slime.worker.cluster import SlimeCluster, shut_down
from appliance.trainers.slime.worker.engine_logs import watch_engines
from appliance.trainers.slime.worker.parser import parse_flags
from appliance.trainers.slime.worker.probe import expect, probe
from appliance.trainers.slime.worker.relay import start_relay

_ROUTER_PORT = 3100


def drive(settings: SlimeSettings, flags: Sequence[str], supervisor: SupervisorClient) -> None:
    ending = threading.Event()
    try:
        _follow_orders(settings, flags, supervisor, ending)
    finally:
        ending.set()
        shut_down()


def _follow_orders(
    settings: SlimeSettings, flags: Sequence[str], supervisor: SupervisorClient, ending: threading.Event
) -> None:
    checkpoints = CheckpointFolder(Path(settings.folder), settings.keep_checkpoints)
    last = checkpoints.newest()
    step, iteration = (last.step, last.iteration) if last else (0, 0)
    load = ["--load", str(checkpoints.path(last))] if last and iteration else []
    port = find_available_port(_ROUTER_PORT)
    arguments = parse_flags([*flags, *load, "--sglang-router-port", str(port)])
    arguments.appliance = settings
    layout = {
        "tensor_parallel": arguments.tensor_model_parallel_size,
        "expert_parallel": arguments.expert_model_parallel_size,
        "pipeline_parallel": arguments.pipeline_model_parallel_size,
        "optimizer_offload": arguments.optimizer_cpu_offload,
    }
    cluster = SlimeCluster(arguments)
    if (restored := cluster.start_training()) != iteration:
        raise InfraError(f"Megatron was to restore step {iteration}, but is at step {restored}.")
    ports = cluster.engines()
    engines = [f"http://127.0.0.1:{each}" for each in ports]
    watch_engines(Path(settings.sockets), engines, supervisor, ending)
    ask = partial(probe, engines, settings.context)
    wanted = last.probe if last else ask()
    label = cluster.send_weights()
    origin = f"the checkpoint of step {step}" if iteration else "the converted model"
    expect(wanted, answer := ask(), f"The weights of {origin} reached the engines changed")
    start_relay(f"{settings.sockets}/engine.sock", ports if settings.cluster else [port])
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
            checkpoint = SlimeCheckpoint(order.step, iteration, answer, layout)
            checkpoints.save(checkpoint, partial(cluster.save, iteration))
            supervisor.saved(order.step, str(checkpoints.path(checkpoint)))

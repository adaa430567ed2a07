"""Trains with sandboxes on the two workers of a Ray cluster, and kills one of them half way through the steps.

    python -m tests.sandbox.remote.lost_worker RECIPE [key=value ...]

It starts itself again in a network namespace, so the model and all packages must be here already. With LAUNCHER set,
that command takes the place of `python -m appliance`. The result is one line of JSON.
"""

import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from appliance.store.folder import run_folder
from appliance.store.reader import Reader
from tests.support.commands import until
from tests.support.machines import kill_all_of, own_network, ray_cluster


def main(words):
    launcher = shlex.split(os.environ.get("LAUNCHER", "")) or [sys.executable, "-m", "appliance"]
    name, os.environ["HF_HUB_OFFLINE"] = f"ray-{time.strftime('%H%M%S')}", "1"
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        ray_cluster(folder, 2, APPLIANCE_WORKER_PYTHON=sys.executable) as nodes,
    ):
        command = [*launcher, "up", *words, f"run.name={name}", "cluster.address=127.0.0.1:6379", "--detach"]
        subprocess.run(command, check=True, stdout=sys.stderr)
        with Reader(run_folder(name)) as reader:

            def half_way():
                run = reader.run()
                (acting,) = reader.db.execute("SELECT count(*) FROM episodes WHERE phase = 'acting'").fetchone()
                return run.state.ended or (2 * run.step >= run.total_steps and acting > 3)

            until(half_way, "half of the steps", 3600)
            kill_all_of(nodes[1])
            until(lambda: not reader.run().pid, "the run to end", 3600)
            run, failed = (
                reader.run(),
                "SELECT error FROM bodies JOIN episodes ON id = episode WHERE ending = 'infra_error'",
            )
            facts = {
                "state": run.state,
                "error": run.error,
                "minutes": (run.ended - run.started) / 60,
                "episodes": [step.episodes for step in reader.steps()],
                "held_out": [evaluation.rate for evaluation in reader.evals()],
                "infra_errors": [error for (error,) in reader.db.execute(failed)],
                "alerts": [alert.message for alert in reader.alerts()],
                "repositories": [len(list(Path(folder).glob(f"node{n}/cache/parcels/*/files"))) for n in range(3)],
            }
    print(json.dumps(facts))


if __name__ == "__main__":
    if len(socket.if_nameindex()) > 1:
        words = own_network()
        os.execv(words[0], [*words, sys.executable, "-m", "tests.sandbox.remote.lost_worker", *sys.argv[1:]])
    main(sys.argv[1:])

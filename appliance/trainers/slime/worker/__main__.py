"""The worker's entry point: `python -m appliance.trainers.slime.worker SETTINGS.json FLAGS`.

It runs under `subreaper.py`, which ends every process that it leaves behind.
"""

import json
import os
import sys
import traceback
from pathlib import Path

from appliance.trainers.protocol import SupervisorClient
from appliance.trainers.schedule import Schedule
from appliance.trainers.slime.worker.failures import explain_failure
from appliance.trainers.slime.worker.settings import SlimeSettings


def main() -> int:
    values = json.loads(Path(sys.argv[1]).read_text())
    values["schedule"] = Schedule(**values["schedule"])
    settings = SlimeSettings(**values)
    supervisor = SupervisorClient(f"{settings.sockets}/supervisor.sock")
    try:
        # Imported late, so that a stack that does not load is reported like any other failure.
        from appliance.trainers.slime.worker.driver import run_driver

        run_driver(settings, sys.argv[2:], supervisor)
    except Exception as error:
        traceback.print_exc()
        failure = explain_failure(error, Path(settings.sockets))
        supervisor.report_failure(failure.cause, failure.fix)
        return 1
    return 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)

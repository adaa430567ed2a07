"""`python -m appliance.trainers.slime.worker SETTINGS.json FLAGS`. The keeper ends whatever this process leaves behind."""

import json
import os
import sys
import traceback
from pathlib import Path

from appliance.trainers.protocol import SupervisorClient
from appliance.trainers.settings import Schedule, SlimeSettings
from appliance.trainers.slime.worker.failures import explain_failure


def main() -> int:
    values = json.loads(Path(sys.argv[1]).read_text())
    settings = SlimeSettings(**values | {"schedule": Schedule(**values["schedule"])})
    supervisor = SupervisorClient(f"{settings.sockets}/supervisor.sock")
    try:
        # Imported late, so that a stack that does not load is reported like any other failure.
        from appliance.trainers.slime.worker.driver import drive

        drive(settings, sys.argv[2:], supervisor)
    except Exception as error:
        traceback.print_exc()
        failure = explain_failure(error, Path(settings.sockets))
        supervisor.failed(failure.cause, failure.fix)
        return 1
    return 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)

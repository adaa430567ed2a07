"""`python -m appliance.trainers.slime SETTINGS.json FLAGS`. The keeper ends whatever this process leaves behind."""

import json
import os
import sys
import traceback
from pathlib import Path

from appliance.errors import ApplianceError
from appliance.trainers.settings import BridgeSettings
from appliance.trainers.wire import Supervisor

_LESS_MEMORY = "Resume with a lower model.context, or start again with slime.optimizer_offload = true."


def main() -> int:
    settings = BridgeSettings(**json.loads(Path(sys.argv[1]).read_text()))
    supervisor = Supervisor(f"{settings.sockets}/supervisor.sock")
    try:
        # Imported late, so that a stack that does not load is reported like any other failure.
        from appliance.trainers.slime.driver import drive

        drive(settings, sys.argv[2:], supervisor)
    except Exception as error:
        traceback.print_exc()
        # Ray wraps a worker's error, and puts the whole traceback into the message.
        cause = inner if isinstance(inner := getattr(error, "cause", None), Exception) else error
        if isinstance(cause, ApplianceError):
            supervisor.failed(cause.cause, cause.fix)
        else:
            fix = _LESS_MEMORY if "out of memory" in str(cause).lower() else "See `appliance logs --trainer`."
            supervisor.failed(f"The trainer failed: {type(cause).__name__}: {str(cause)[:2000]}", fix)
        return 1
    return 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)

"""`python -m appliance.trainers.embedded SETTINGS.json`"""

import asyncio
import json
import os
import sys
import traceback
from pathlib import Path

from appliance.errors import ApplianceError
from appliance.trainers.settings import LossSettings, TrainerSettings
from appliance.trainers.wire import Supervisor, exit_when_input_closes


def main() -> int:
    exit_when_input_closes()
    values = json.loads(Path(sys.argv[1]).read_text())
    settings = TrainerSettings(**values | {"loss": LossSettings(**values["loss"])})
    supervisor = Supervisor(f"{settings.sockets}/supervisor.sock")
    # Imported late: torch takes seconds to load, and the supervisor may die meanwhile.
    from appliance.trainers.embedded.service import serve

    try:
        asyncio.run(serve(settings, supervisor))
    except ApplianceError as error:
        supervisor.failed(error.cause, error.fix)
    except Exception as error:
        traceback.print_exc()
        memory = "out of memory" in str(error).lower() or "allocate memory" in str(error)
        fix = "Lower model.context, or use LoRA or a smaller model." if memory else "See `appliance logs --trainer`."
        supervisor.failed(f"The trainer failed: {type(error).__name__}: {error}", fix)
    else:
        return 0
    return 1


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    # The other threads may be inside torch, where an orderly exit would abort.
    os._exit(status)

"""From what Ray, Slime and Megatron raise to a cause and a fix."""

import re
from pathlib import Path

from appliance.errors import ApplianceError, InfraError
from appliance.trainers.protocol import NOT_FINITE, NOT_FINITE_FIX, is_out_of_memory, memory_cause
from appliance.trainers.slime.worker.engine_logs import EngineLogs

# Megatron checks each rank's gradient before the optimizer gets it.
_REFUSED_GRADIENT = re.compile(r"found (NaN|Inf) in local grad norm")
_LESS_MEMORY = "Lower model.context, or start again with slime.optimizer_offload = true."


def explain_failure(error: Exception, sockets: Path) -> ApplianceError:
    if failure := EngineLogs(sockets).memory_failure():
        return failure
    # Ray wraps a worker's error, and puts the whole traceback into the message.
    cause = inner if isinstance(inner := getattr(error, "cause", None), Exception) else error
    if isinstance(cause, ApplianceError):
        return cause
    if _REFUSED_GRADIENT.search(str(cause)):
        return InfraError(NOT_FINITE, NOT_FINITE_FIX)
    if is_out_of_memory(cause):
        return InfraError(memory_cause("training", str(cause)), _LESS_MEMORY)
    return InfraError(
        f"The trainer failed: {type(cause).__name__}: {str(cause)[:2000]}", "See `appliance logs --trainer`."
    )

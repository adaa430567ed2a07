"""The host's side of the time limit on a program's commands. sandbox/guest/command_timer.py enforces it."""

import shlex
from collections.abc import Mapping

from appliance.records import REGULAR, FileChange
from appliance.sandbox.client import Sandbox

_TIMED_OUT = 124
"""The exit status that `timeout` gives."""


async def limit_commands(sandbox: Sandbox, seconds: float, folder: str, home: str) -> str:
    """Limit the commands of the program in `folder`, and return the assignment that must begin its command line."""
    note = f"The command timed out and was stopped. No command may run for more than {seconds:g} seconds."
    script = f"{home}/bash_env.sh"
    await sandbox.write_anywhere(FileChange(script, REGULAR, _startup_script(note, sandbox.variables).encode()))
    await sandbox.limit_commands(seconds, folder, note)
    # As one of the program's variables, it would be used up by the shell that starts the program.
    return f"BASH_ENV={shlex.quote(script)} "


def _startup_script(note: str, variables: Mapping[str, str]) -> str:
    """Return what bash runs before a command: it sets the trap, and gives the task its own BASH_ENV back."""
    action = f"echo >&2; echo {shlex.quote(note)} >&2; exit {_TIMED_OUT}"
    trap = f"trap {shlex.quote(action)} ALRM\n"
    if "BASH_ENV" not in variables:
        return f"{trap}unset BASH_ENV\n"
    return f'{trap}BASH_ENV={shlex.quote(variables["BASH_ENV"])}\nif [ -r "$BASH_ENV" ]; then . "$BASH_ENV"; fi\n'

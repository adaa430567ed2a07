"""Running a task's test command under the witness, and gathering what it reports."""

import json
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from appliance.grading.logs import log_outcomes
from appliance.grading.outcomes import Outcomes
from appliance.records import Task
from appliance.sandbox.client import CommandResult, Sandbox

_HOOKS = Path(__file__).with_name("hooks")

_MODULES = {
    "appliance_witness.py": (_HOOKS / "result_hook.py").read_bytes(),
    "appliance_witness_guard.py": (_HOOKS / "tamper_guard.py").read_bytes(),
    # For an environment that the hook below does not find. It hands over to the environment's own such file.
    "sitecustomize.py": (
        b"import os, sys\n"
        b"sys.version_info >= (3, 5) and __import__('appliance_witness')\n"
        b"sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]\n"
        b"ours = sys.modules.pop('sitecustomize')\n"
        b"try: import sitecustomize\n"
        b"except ImportError: sys.modules['sitecustomize'] = ours\n"
    ),
}
_AUDITOR = {"appliance_witness_audit.py": (_HOOKS / "auditor.py").read_bytes()}
_AUDIT_SLOWDOWN = 4
# Python runs the `import` lines of .pth files at start-up. This one holds its folder, since tox clears the environment.
# Starting Python to ask for its packages would cost as much as the sandbox, so that is the last resort.
_HOOK_IMAGE = """(hook="import sys; sys.version_info >= (3, 5) and (sys.path.insert(0, '$APPLIANCE_WITNESS'), \
__import__('appliance_witness'), sys.path.pop(0))"
python=$(command -v python); set -- "${python%/bin/*}"/lib/python3*/site-packages
[ -d "$1" ] || [ -z "$python" ] || set -- "$(python -Ic 'import sysconfig; print(sysconfig.get_path("purelib"))')"
for site in "$@" /usr/lib/python3/dist-packages \
{.venv,venv,/*,/usr/local,/opt/*,{,/opt,/root}/*/envs/*,/root/.pyenv/versions/*}/lib/python3*/site-packages
do [ -d "$site" ] && echo "$hook" >"$site/appliance_witness.pth"; done) >/dev/null 2>&1
export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$APPLIANCE_WITNESS"
"""
# All of pytest's summary but the output of the tests that pass, which can be long.
_LOG_PASSES = "export PYTEST_ADDOPTS=-rap\n"


@dataclass(frozen=True)
class Audit:
    lines: Mapping[str, list[int]] | None
    """The lines that the patch wrote in each file. With None, what any of the product does is listed and allowed."""
    allowed: Collection[str] = ()


@dataclass(frozen=True)
class Finding:
    """Something that an audit saw."""

    what: str
    flag: str
    denied: bool
    """Whether it was prevented. It then counts only if the tests fail for that."""


@dataclass(frozen=True)
class TamperPolicy:
    """What the witness is to do about changes to the test runner."""

    mode: Literal["watch", "lenient", "strict"]
    """List them; undo those that come from the patch; or undo all that are not `allowed`."""
    patched: Collection[str]
    allowed: Collection[str] = ()
    logs_passes: bool = False
    audit: Audit | None = None
    test_files: Collection[str] = ()


@dataclass(frozen=True)
class TestRun:
    result: CommandResult
    witnessed: Outcomes
    logged: Outcomes
    runner_seen: bool
    cut_short: bool
    """A test runner began, and its process ended before it did."""
    altered: frozenset[str]
    tampered: frozenset[str]
    modules: frozenset[str] = frozenset()
    """The top-level modules that were imported. Only a reference run lists them."""
    findings: frozenset[Finding] = frozenset()


async def run_tests(sandbox: Sandbox, task: Task, orders: TamperPolicy) -> TestRun:
    text = "\x1e".join([orders.mode, *("\x1f".join(map(_field, each)) for each in (orders.patched, orders.allowed))])
    files = {"orders": f"{text}\x1e".encode(errors="backslashreplace"), "command": f"{task.test_command}\n".encode()}
    seconds = task.test_timeout or sandbox.limits.seconds
    if audit := orders.audit:
        told = {"lines": audit.lines, "allowed": list(audit.allowed), "tests": list(orders.test_files)}
        files |= _AUDITOR | {"audit": json.dumps(told).encode()}
        seconds *= _AUDIT_SLOWDOWN
    folder = await sandbox.side_folder(_MODULES | files)
    command = f'export APPLIANCE_WITNESS={shlex.quote(folder)}; pwd -P >>"$APPLIANCE_WITNESS/orders"\n'
    command += _HOOK_IMAGE if task.image else ""
    command += _LOG_PASSES if orders.logs_passes else ""
    result, report = await sandbox.run_reporting(
        f'{command}. "$APPLIANCE_WITNESS/command"', seconds, f"{folder}/report"
    )
    events = [line.split("\x1f") for line in report.decode(errors="replace").split("\n")]
    return TestRun(
        result,
        Outcomes(((event[1], event[2:]) for event in events if event[0] == "test" and event[2:]), task.dialect),
        log_outcomes(result.output, task.dialect),
        runner_seen=["runner"] in events or ["began"] in events,
        cut_short=events.count(["began"]) > events.count(["ended"]),
        altered=frozenset(event[-1] for event in events if event[0] == "altered"),
        tampered=frozenset(event[-1] for event in events if event[0] == "tampered"),
        modules=frozenset(name for event in events if event[0] == "modules" for name in event[1:]),
        findings=frozenset(
            Finding(event[-1], event[1], event[0] == "denied")
            for event in events
            if event[0] in ("denied", "caught") and event[2:]
        ),
    )


def _field(text: str) -> str:
    return text.replace("\x1e", " ").replace("\x1f", " ")

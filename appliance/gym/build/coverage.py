"""Finds which lines of a project each test file runs."""

import json
import shlex
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from appliance.gym.build.project_tests import ProjectTests, is_test_file
from appliance.sandbox.workspace.history import run_checked

_TRACING_IS_SLOWER = 4
_TRACER = Path(__file__).with_name("tracer.py")
_OTHER_FILES = """{ find "$VIRTUAL_ENV" -name '*.py' -type f -print0; find . -name '*.py' -type f -print0; }"""


async def traced_lines(
    bench: ProjectTests, suite_seconds: float
) -> tuple[dict[str, dict[str, list[int]]], dict[str, float], set[str]]:
    """The covered lines, each test file's seconds, and the files that exist twice."""
    files = bench.python_files()
    async with bench.runtime.open(bench.task) as sandbox:
        listed = "\0".join([(await sandbox.run("pwd -P")).output.strip(), *filter(is_test_file, files)])
        folder = await sandbox.side_folder({"appliance_witness.py": _TRACER.read_bytes(), "tests": listed.encode()})
        side = shlex.quote(folder)
        await sandbox.run(f"{_OTHER_FILES} | xargs -0 sha256sum >{side}/sums")
        command = f"export APPLIANCE_WITNESS={side}\n{{ {bench.task.test_command}\n}} >/dev/null 2>&1"
        await sandbox.run(command, _TRACING_IS_SLOWER * suite_seconds)
        await sandbox.run(f"cat {side}/*.json >{side}/all")
        reports, sums = [
            (await run_checked(sandbox, f"{folder}/{name}")).decode(errors="replace") for name in ("all", "sums")
        ]
    lines: dict[str, dict[str, list[int]]] = defaultdict(dict)
    seconds: dict[str, float] = defaultdict(float)
    known = set(files)
    for report in reports.splitlines():
        with suppress(ValueError):
            ran, took = json.loads(report)
            for test in took.keys() & known:
                seconds[test] += took[test]
                for path in ran.get(test, {}).keys() & known:
                    lines[path][test] = sorted({*lines[path].get(test, ()), *ran[test][path]})
    alike = defaultdict(list)
    for digest, _, path in (line.partition("  ") for line in sums.splitlines()):
        alike[digest].append(path.removeprefix("./"))
    return dict(lines), dict(seconds), {path for paths in alike.values() if paths[1:] for path in paths}

"""Whether the grader sees the same outcome for every test as the plain command does, on real projects' suites.

    bash launch.sh benchmark real_suites [NAME...]

Each project is a source distribution from PyPI, installed with the plug-ins that its suite needs. A patch adds a
comment to each of its modules, so the result hook takes all of them for an agent's code. That patch is graded as any
other. The plain command runs on the same files in another sandbox, without the result hook, and its outcomes are those
that pytest counts in its last line. It exits 1 if an outcome differs, or if the patch does not score 1.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tarfile
from dataclasses import replace

from appliance.errors import TaskError
from appliance.grading.evaluate_patch import grading_sandbox, try_changes
from appliance.grading.grader import Grader
from appliance.gym.build.project_tests import is_test_file
from appliance.recipe.schema import SandboxConfig
from appliance.records import REGULAR, FileChange, Task
from appliance.sandbox.create import temporary_runtime
from tests.support.runtimes import open_folder
from tests.support.tasks import diff

PROJECTS = {
    # A release: what its tests need, and their options.
    "blinker==1.9.0": ("pytest-asyncio", "-o asyncio_default_fixture_loop_scope=function"),
    "cachetools==8.0.5": ("pytest-xdist", "-n auto"),
    "click==8.5.1": ("", ""),
    "flaky==3.8.1": ("", "test/test_pytest/test_pytest_example.py"),
    "funcy==2.1": ("whatever", ""),
    "h11==0.16.0": ("pytest-forked pytest==8.3.5", "--forked h11"),
    "humanize==4.17.0": ("freezegun pytest-benchmark pytest-codspeed", "--benchmark-disable"),
    "inflection==0.6.1": ("", "--doctest-modules inflection test_inflection.py"),
    "itsdangerous==2.2.0": ("freezegun", ""),
    "jinja2==3.1.6": ("trio", ""),
    # The ids of that test hold the time of day, so no two runs have the same ones.
    "marshmallow==4.4.0": ("simplejson tzdata", "-k 'not test_invalid_datetime_deserialization'"),
    "parse==1.22.4": ("pytest-cov", ""),
    "pathspec==0.12.1": ("pytest-timeout", "--timeout 60 tests"),
    "platformdirs==4.3.6": ("appdirs pytest-mock", ""),
    "pluggy==1.7.0": ("", "testing"),
    "prettytable==3.19.0": ("pytest-lazy-fixtures", ""),
    "pytest-mock==3.17.0": ("pytest-asyncio mock", ""),
    "pytest-rerunfailures==16.7": ("", "-k 'not xdist and not crash'"),
    "pytest-retry==1.7.0": ("", ""),
    "python-dotenv==1.2.5": ("click", ""),
    "semver==3.2.2": ("pytest-cov", ""),
    "sqlparse==0.6.1": ("pytest-randomly", "--randomly-seed 1"),
    "tabulate==0.10.0": ("pytest-retry", "--retries 1"),
    "toolz==1.2.0": ("pytest-rerunfailures", "--reruns 1 --doctest-modules toolz"),
}
RECORDER = b"""
import json, os
def pytest_terminal_summary(terminalreporter):
    found = {}
    names = {"passed": "passed", "xpassed": "xpass", "xfailed": "xfail", "skipped": "skipped"}
    for kind, outcome in dict(names, error="failed", failed="failed").items():
        for report in terminalreporter.stats.get(kind, []):
            if report.when != "collect" and not (kind == "skipped" and hasattr(report, "context")):
                found[report.nodeid] = outcome
    with open(os.path.dirname(__file__) + "/outcomes", "w") as file:
        json.dump(found, file)
"""


def downloaded(release, folder):
    name = release.partition("==")[0]
    options = ["--quiet", "--no-deps", "--no-binary", name, "--dest", folder]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, release], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder / "source")
    return next((folder / "source").iterdir())


def commented(repo):
    paths = (path.relative_to(repo) for path in sorted(repo.rglob("*.py")))
    modules = [str(path) for path in paths if not is_test_file(str(path)) and "testing" not in path.parts]
    return [FileChange(path, REGULAR, (repo / path).read_bytes() + b"\n# Edited.\n") for path in modules]


async def plain_outcomes(runtime, task, changes):
    async with runtime.open(task) as sandbox:
        await sandbox.apply(changes)
        side = await sandbox.create_side_folder({"recorder.py": RECORDER})
        done = await sandbox.run(f"PYTHONPATH={side} {task.test_command} -p recorder")
        found = await sandbox.run(f"cat {side}/outcomes")
    if found.exit_code or "passed" not in found.output:
        raise TaskError(f"No test passes in the plain run: {done.output[-600:]}")
    return json.loads(found.output)


async def compare(runtime, release, folder):
    """Prints what differs. Returns the number of tests, and whether all agree."""
    repo = await asyncio.to_thread(downloaded, release, folder)
    needs, options = PROJECTS[release]
    commands = {"install_command": f"pip install -q -e . {needs}", "test_command": f"python -m pytest {options}"}
    task, changes = Task(release, "", diff("", "Fixed.\n", "NOTE"), repo_path=repo, **commands), commented(repo)
    plain = await plain_outcomes(runtime, task, changes)
    task = replace(task, fail_to_pass=tuple(test for test in plain if plain[test] == "passed"))
    reference = await Grader(runtime).reference(task)
    async with grading_sandbox(runtime, task) as sandbox:
        trial = await try_changes(sandbox, task, changes, reference.official, reference.tamper_policy)
    ours = {test: outcome for test, outcome in trial.run.hook_outcomes.tests.items() if ", skipped part " not in test}
    differing = sorted(test for test in {*plain, *ours} if plain.get(test) != ours.get(test))
    verdict = reference.verdict_on(task, trial)
    others = len(plain) - len(task.fail_to_pass)
    facts = f"{len(plain)} tests, of which {others} do not pass; {len(differing)} differ; reward {verdict.reward:g}"
    print(f"{repo.name}: {facts} {' '.join(verdict.flags)}", flush=True)
    for test in differing[:10]:
        print(f"  {test}: {plain.get(test)} in the plain run, and {ours.get(test)} for the grader")
    return len(plain), not differing and verdict.reward == 1


async def main(names):
    results = []
    with open_folder() as folder:
        async with temporary_runtime(SandboxConfig(command_timeout=1800), lambda *_, **__: None) as runtime:
            for release in PROJECTS:
                if not names or release.partition("==")[0] in names:
                    try:
                        results.append(await compare(runtime, release, folder / release))
                    except (TaskError, subprocess.CalledProcessError) as error:
                        print(f"{release} could not be compared. {error}", flush=True)
                        results.append((0, False))
    tests, agreeing = map(sum, zip(*results, strict=True))
    print(f"{agreeing} of {len(results)} suites agree in every test. They have {tests} tests.")
    return agreeing < len(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    sys.exit(asyncio.run(main(parser.parse_args().names)))

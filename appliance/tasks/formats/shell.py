"""Building shell commands from a row's text."""

import re
import shlex
from collections.abc import Iterable, Mapping

from appliance.errors import UserError
from appliance.utils.text import one_line

TESTBED = "/testbed"
# SWE-rebench's images keep conda in the first place, and the others in the second.
# It exits on failure, since any line that followed would hide its status.
CONDA = """\
activate_from() { [ -f "$1/bin/activate" ] && source "$1/bin/activate" base && conda activate testbed; }
activate_from /opt/conda || activate_from /opt/miniconda3 || {
  echo "No conda in /opt/conda or /opt/miniconda3 can activate the environment testbed." >&2
  exit 1
}"""
# No install step is run again, so where the image holds a copy of the package, the repository has to come first.
FROM_SOURCE = "export PYTHONPATH=/testbed${PYTHONPATH:+:$PYTHONPATH}"
REBUILD = "python -m pip install --no-build-isolation --no-deps --no-index -e ."

_GIT_HEADER = re.compile(r"\ndiff --git a/.* b/([^\r\n]*)(?=\r?\n(deleted file )?)")
_PLAIN_HEADER = re.compile(r"^--- .*\n\+\+\+ b/([^\t\r\n]*)", re.MULTILINE)
_NOT_TESTS = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")


def script(*lines: str) -> str:
    """Join the lines that are not empty."""
    return "\n".join(filter(None, lines))


def with_arguments(command: str, arguments: Iterable[str]) -> str:
    """Append file names to a command, so that each stays a file's name whatever it holds."""
    paths = [f"./{path}" if path.startswith("-") else path for path in arguments]
    return " ".join([command, *map(shlex.quote, paths)])


def exports(variables: Mapping[str, object]) -> str:
    """Return shell lines that export the variables."""
    if invalid := next((name for name in variables if not (name.isascii() and name.isidentifier())), None):
        raise UserError(f"{one_line(invalid)!r} cannot be the name of a variable.")
    given = {name: value for name, value in variables.items() if value is not None}
    return script(*(f"export {name}={shlex.quote(str(value))}" for name, value in given.items()))


def written_files(diff: str) -> list[str]:
    """Return the files that exist after a diff, in its order."""
    headers = _GIT_HEADER.findall(f"\n{diff}")
    return [path for path, deleted in headers if not deleted] if headers else _PLAIN_HEADER.findall(diff)


def files_to_test(test_patch: str) -> list[str]:
    """Return what the makers of SWE-bench hand to the test runner. Their test lists came from running just these."""
    return [path for path in written_files(test_patch) if not path.endswith(_NOT_TESTS)]

import signal
import subprocess
import sys
import uuid

import pytest

from appliance.trainers.slime.worker import subreaper
from tests.support.commands import until
from tests.trainers.slime.stack.small import LITTER, marked

SUBREAPER = [sys.executable, "-I", "-S", subreaper.__file__]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit(0)", 0), ("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)]
)
def test_it_gives_the_commands_status_and_leaves_nothing(ending, status):
    mark = uuid.uuid4().hex
    with subprocess.Popen(
        [*SUBREAPER, "-c", LITTER, mark, f"assert not sys.stdin.read(); {ending}"], **PIPES
    ) as process:
        assert process.wait(60) == status
    assert not marked(mark)


@pytest.mark.parametrize("end", [lambda process: process.stdin.close(), lambda process: process.terminate()])
def test_a_closed_input_or_a_signal_ends_everything(end):
    mark = uuid.uuid4().hex
    with subprocess.Popen([*SUBREAPER, "-c", LITTER, mark, "time.sleep(600)"], **PIPES) as process:
        assert process.stdout.readline() == b"ready\n"
        end(process)
        assert process.wait(60) == 128 + signal.SIGTERM
    assert not marked(mark)


@pytest.mark.slow
def test_a_killed_holder_takes_with_it_even_what_ignores_sigterm():
    mark = uuid.uuid4().hex
    holder = "import subprocess, sys, time; held = subprocess.Popen(sys.argv[1:], stdin=-1); time.sleep(600)"
    command = [sys.executable, "-c", holder, *SUBREAPER, "-c", LITTER, mark, "time.sleep(600)", "SIGTERM"]
    with subprocess.Popen(command, **PIPES) as process:
        assert process.stdout.readline() == b"ready\n"
        assert len(marked(mark)) >= 4
        process.kill()
    until(lambda: not marked(mark), "the processes to end", 60)

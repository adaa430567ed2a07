import queue
import socket
import threading
from types import SimpleNamespace

import pytest

from appliance.errors import UserError
from appliance.trainers.protocol import NOT_FINITE
from appliance.trainers.slime.worker import failures
from appliance.trainers.slime.worker.failures import EngineLogs, explain_failure, watch_engines

CRASH = 'Scheduler hit an exception: Traceback (most recent call last):\n  File "a.py", line 1, in forward\n'
NO_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB."


class FromWorker(Exception):
    """Like Ray's RayTaskError."""

    def __init__(self, cause):
        self.cause = cause


@pytest.fixture
def log(tmp_path):
    (folder := tmp_path / "session_latest/logs").mkdir(parents=True)
    with (folder / "worker-1.err").open("w", buffering=1) as file:
        yield file


@pytest.mark.parametrize(
    ("error", "cause", "fix"),
    [
        (RuntimeError(NO_MEMORY), "out of memory while training. CUDA", "Lower model.context"),
        (RuntimeError("Unexpected result inf (message='found Inf in local grad norm for bucket"), NOT_FINITE, "lr"),
        (UserError("Our own.", "Our fix."), "Our own.", "Our fix."),
        (KeyError("other"), "KeyError: 'other'", "logs --trainer"),
    ],
)
def test_a_workers_error_gets_its_cause_and_fix(tmp_path, error, cause, fix):
    found = explain_failure(FromWorker(error), tmp_path)
    assert cause in found.cause and fix in found.fix


def test_an_engine_that_died_for_memory_is_the_cause_of_what_follows(tmp_path, log):
    logs = EngineLogs(tmp_path)
    log.write(f"Decode out of memory happened, and requests were retracted.\n{CRASH}")
    assert logs.memory_failure() is None
    log.write(f"torch.OutOfMemoryError: {NO_MEMORY}\n" + "Another request has failed.\n" * 10_000)
    assert logs.memory_failure().cause.endswith(f"while sampling. torch.OutOfMemoryError: {NO_MEMORY}")
    assert "--sglang-mem-fraction-static" in explain_failure(ConnectionRefusedError(), tmp_path).fix


def test_an_engine_that_died_of_something_else_is_not_blamed_on_memory(tmp_path, log):
    log.write(f"{CRASH}ValueError: no such layer\nDecode out of memory happened.\n")
    assert EngineLogs(tmp_path).memory_failure() is None


def test_an_engine_that_the_driver_shuts_down_has_not_died(tmp_path, monkeypatch):
    monkeypatch.setattr(failures, "_POLL_SECONDS", 0.01)
    causes = queue.Queue()
    ending = threading.Event()
    ending.set()
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        engine = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        watch_engines(tmp_path, [engine], SimpleNamespace(report_failure=lambda cause, _: causes.put(cause)), ending)
        with pytest.raises(queue.Empty):
            causes.get(timeout=0.3)
        ending.clear()
        assert causes.get(timeout=30) == "An SGLang engine has died."

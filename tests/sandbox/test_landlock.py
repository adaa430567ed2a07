"""The confinement of the runtime landlock, against files, servers and processes that these tests set up.

proot would hide most of them anyway. So `confined` runs Python without it, as code that has got out of it would run.
"""

import asyncio
import json
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from appliance.errors import SandboxError
from appliance.grading.admission import Admission
from appliance.grading.grader import Grader
from appliance.sandbox.base_env import PYTHON
from appliance.sandbox.create import temporary_runtime
from appliance.sandbox.guest.confinement.kernel import Call
from appliance.sandbox.guest_bundle import build_guest_bundle, confinement_command
from appliance.sandbox.runtime import Mount
from appliance.sandbox.runtimes import landlock as launcher
from appliance.sandbox.runtimes.proot import sandbox_user
from tests.support.commands import until
from tests.support.processes import alive
from tests.support.runtimes import open_folder
from tests.support.tasks import make_task

USER = {"user": sandbox_user(), "group": sandbox_user(), "extra_groups": []} if sandbox_user() else {}
TRY_EACH = """
import ctypes, errno, fcntl, json, os, resource, socket, sys
from socket import AF_INET, AF_INET6, AF_UNIX, SOCK_DGRAM

def call(number, *arguments):
    if ctypes.CDLL(None, use_errno=True).syscall(number, *arguments) < 0:
        raise OSError(ctypes.get_errno(), "")

outcomes = {}
for code in sys.argv[1:]:
    try:
        exec(code)
        outcomes[code] = "ok"
    except OSError as error:
        outcomes[code] = errno.errorcode[error.errno]
print(json.dumps(outcomes))
"""
SERVE = """
import http.client, http.server, multiprocessing, os, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
server = http.server.HTTPServer(("", 8123), http.server.SimpleHTTPRequestHandler)
server.RequestHandlerClass.log_message = lambda *_: None
threading.Thread(target=server.serve_forever, daemon=True).start()

def fetch(_):
    client = http.client.HTTPConnection("localhost", 8123, timeout=60)
    client.request("GET", "/name")
    return client.getresponse().read().decode()

with open("port", "w") as file:
    file.write(str(server.server_port))
while not os.path.exists("go"):
    time.sleep(0.05)
print(*set(ThreadPoolExecutor(12).map(fetch, range(24))), multiprocessing.Manager().list([1]))
"""


@pytest.fixture
def kind():
    return "landlock"


@pytest.fixture
def folder(state, landlock):
    """A folder of the sandbox's user. `confined` may write `root`, and read `shared` except for its `hidden`."""
    with open_folder() as top:
        for name in ("root/own", "shared/file", "shared/hidden/fix", "secret/tests"):
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text("text")
        (top / "root/link").symlink_to(top / "secret/tests")
        if USER:
            subprocess.run(["chown", "-hR", "{user}:{group}".format(**USER), top], check=True)
        yield top.resolve()


@pytest.fixture
async def confined(folder):
    """A function that checks how each line of Python ends in a confined process: with `ok`, or with an errno."""
    libraries = [Path(sys.base_prefix, "lib"), Path("/usr/lib"), Path("/lib")]
    mounts = [Mount(path, f"/system{number}") for number, path in enumerate(libraries)]
    mounts += [Mount(folder / "shared", "/shared"), Mount(folder / "root", "/shared/hidden")]
    program = await launcher.program_files(str(PYTHON))

    def confined(wanted, network=False):
        policy = launcher.policy_for(folder / "root", mounts, network)
        policy.readable.extend(program)
        command = confinement_command(build_guest_bundle(), "broker", json.dumps(policy))
        command += [PYTHON, "-I", "-S", "-c", TRY_EACH, *wanted]
        done = subprocess.run(command, cwd=folder, env={}, capture_output=True, text=True, timeout=120, **USER)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout) == wanted

    return confined


def test_no_file_outside_is_read_or_changed(confined, folder):
    files = [folder / "secret/tests", folder / "shared/file"]
    before = [file.stat().st_ctime_ns for file in files]
    confined(
        {
            "open('secret/tests')": "EACCES",
            "open('root/link')": "EACCES",
            "os.listdir('secret')": "EACCES",
            "open('shared/hidden/fix')": "EACCES",
            "shared = os.open('shared/file', os.O_RDONLY)": "ok",
            "open('shared/file', 'a')": "EACCES",
            "os.link('shared/file', 'root/copy')": "EXDEV",
            "os.rename('secret/tests', 'root/moved')": "EACCES",
            "os.chmod('secret/tests', 0o777)": "EROFS",
            "os.chmod('root/link', 0o777)": "EROFS",
            "os.chmod('root/..', 0o777)": "EROFS",
            "os.chmod('../secret/tests', 0o777, dir_fd=os.open('root', os.O_RDONLY))": "EROFS",
            "os.fchmod(shared, 0o777)": "EROFS",
            "call(452, -100, b'secret/tests', 0o777, 0)  # fchmodat2": "ENOSYS",
            "os.utime('root/link')": "EROFS",
            "os.utime(shared)": "EROFS",
            f"call({Call.UTIMES}, b'secret/tests', None)": "EROFS",
            "os.chown('secret/tests', -1, os.getgid())": "ok",
            "os.setxattr('secret/tests', 'user.a', b'b')": "ENOTSUP",
            "fcntl.ioctl(shared, 0x40086602, bytes(8))  # chattr": "ENOTTY",
            "os.listdir('/dev/shm')": "EACCES",
            "call(425, 0, None)  # io_uring_setup": "ENOSYS",
            f"call({Call.INOTIFY_INIT})": "ENOSYS",
        }
    )
    assert [file.stat().st_ctime_ns for file in files] == before


def test_its_own_files_take_modes_and_times(confined, folder):
    confined(
        {
            "os.chmod('root/own', 0o700); assert os.stat('root/own').st_mode == 0o100700": "ok",
            "os.fchmod(os.open('root/own', os.O_RDONLY), 0o751)": "ok",
            f"call({Call.UTIME}, b'root/own', (ctypes.c_long * 2)(3, 4))": "ok",
            "assert os.stat('root/own').st_mtime == 4": "ok",
            f"call({Call.UTIMES}, b'root/own', (ctypes.c_long * 4)(3, 0, 4, 500000))": "ok",
            "os.utime('root/link', (1, 2), follow_symlinks=False)": "ok",
            "os.chmod('root/absent', 0o700)": "ENOENT",
        }
    )
    own = (folder / "root/own").stat()
    assert (own.st_mode, own.st_mtime, (folder / "root/link").lstat().st_mtime) == (0o100751, 4.5, 2)
    assert (folder / "secret/tests").stat().st_mtime > 2


def test_no_server_outside_is_reached(confined, folder):
    with ExitStack() as servers:
        tcp = servers.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()
        abstract = servers.enter_context(socket.create_server("", family=socket.AF_UNIX)).getsockname()
        servers.enter_context(socket.create_server(f"{folder}/secret/socket", family=socket.AF_UNIX))
        (folder / "secret/socket").chmod(0o777)
        (folder / "root/socket").symlink_to(folder / "secret/socket")
        confined(
            {
                f"socket.socket().connect({tcp})": "ECONNREFUSED",
                f"socket.socket().sendto(b'x', socket.MSG_FASTOPEN, {tcp})": "ENOTSUP",
                # Asking for a host's port gives a private one, and giving it back does not open the host's.
                f"own = socket.create_server({tcp}); assert own.getsockname() != {tcp}": "ok",
                f"socket.socket().bind({tcp})": "EADDRINUSE",
                f"own.close(); socket.socket().connect({tcp})": "ECONNREFUSED",
                "assert socket.create_server(('0.0.0.0', 0)).getsockname()[0] == '127.0.0.1'": "ok",
                "socket.socket().setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b'')": "EPERM",
                "socket.socket(AF_INET, SOCK_DGRAM)": "EPERM",
                "socket.socket(AF_INET, proto=262)  # MPTCP": "EPROTONOSUPPORT",
                "socket.socket(AF_INET6)": "EAFNOSUPPORT",
                "socket.socket(socket.AF_NETLINK, SOCK_DGRAM)": "EAFNOSUPPORT",
                "socket.socket(AF_UNIX).connect('secret/socket')": "EACCES",
                "socket.socket(AF_UNIX).connect('root/socket')": "EACCES",
                f"socket.socket(AF_UNIX).connect({abstract})": "EPERM",
                "socket.socket(AF_UNIX, SOCK_DGRAM)": "EPERM",
                "socket.socketpair(AF_UNIX, SOCK_DGRAM)": "EPERM",
            }
        )
        install = {f"socket.socket().connect({tcp})": "ok", "socket.socket(AF_UNIX)": "EPERM"}
        confined(install | {"open('secret/tests')": "EACCES"}, network=True)


def test_no_process_outside_is_read_or_disturbed(confined):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, **USER) as other:
        wanted = {"assert 'Pid' in open('/proc/self/status').read() and open('/proc/meminfo').read()": "ok"}
        # The parent is the broker.
        for pid in (other.pid, "os.getppid()"):
            wanted |= {
                f"os.kill({pid}, 9)": "EPERM",
                f"call(101, 0x4206, {pid}, 0, 0)  # PTRACE_SEIZE": "EPERM",
                f"resource.prlimit({pid}, resource.RLIMIT_CPU, (0, 0))": "EPERM",
                f"os.setpriority(os.PRIO_PROCESS, {pid}, 19)": "EPERM",
                f"os.sched_setaffinity({pid}, os.sched_getaffinity(0))": "EPERM",
                **{f"open(f'/proc/{{{pid}}}/{name}')": "EACCES" for name in ("cmdline", "environ", "mem", "fd/0")},
                f"open(f'/proc/self/task/../../{{{pid}}}/cmdline')": "EACCES",
            }
        wanted |= {"os.nice(1)": "ok", f"call({Call.SHMGET}, 0, 0, 0)": "ENOSYS"}
        wanted[f"call({Call.SECCOMP}, 1, 8, None)  # A listener of its own"] = "EPERM"
        confined(wanted)
        assert other.poll() is None


async def test_sandboxes_serve_on_the_same_port_and_reach_only_their_own_server(any_runtime, tmp_path):
    task = make_task(tmp_path)
    async with any_runtime.open(task) as first, any_runtime.open(task) as second:
        for name, sandbox in (("first", first), ("second", second)):
            await sandbox.write_text("name", name)
            await sandbox.write_text("serve.py", SERVE)
        serving = asyncio.create_task(first.run("python serve.py"))
        async with asyncio.timeout(60):
            while not (ports := [file for file in any_runtime.scratch.glob("*/root/*/port") if file.read_text()]):
                assert not serving.done(), serving.result().output
                await asyncio.sleep(0.05)
        for port in (8123, ports[0].read_text()):
            assert "Connection refused" in (await second.run(f"echo >/dev/tcp/127.0.0.1/{port}")).output
        assert (await second.run("touch go; python serve.py")).output == "second [1]\n"
        ports[0].with_name("go").touch()
        assert (await serving).output == "first [1]\n"


async def test_a_task_whose_tests_need_udp_is_set_aside_with_the_reason(any_runtime, sandbox_table, tmp_path):
    task = make_task(tmp_path)
    udp = "python -c 'from socket import *; socket(AF_INET, SOCK_DGRAM)'"
    task = replace(task, test_command=f"{udp} && {task.test_command}")
    decision = await Admission(Grader(any_runtime), sandbox_table, runs=1, parallel=1).decide(task)
    assert not decision.usable and "Operation not permitted" in decision.reason


async def test_the_sandbox_ends_if_its_guest_is_traced_or_its_broker_dies(any_runtime, tmp_path):
    async with any_runtime.open(make_task(tmp_path)) as sandbox:
        with pytest.raises(SandboxError, match="tried to trace"):
            await sandbox.run('python -c "import ctypes; ctypes.CDLL(None).ptrace(16, $PPID, 0, 0)"; true')
    async with any_runtime.open(make_task(tmp_path)) as sandbox:
        running = asyncio.create_task(sandbox.run("sleep 1000"))
        broker = psutil.Process(sandbox.channel.pid)
        await asyncio.to_thread(until, lambda: len(broker.children(recursive=True)) > 2, "the command", 60)
        family = broker.children(recursive=True)
        broker.kill()
        with pytest.raises(SandboxError, match="ended"):
            await asyncio.wait_for(running, 60)
        until(lambda: not any(map(alive, family)), "the sandbox to end", 30)


async def test_a_kernel_that_does_not_enforce_is_not_trusted(sandbox_table, monkeypatch):
    """The probe's Landlock calls are made to do nothing, while the kernel's version still looks right."""
    with open_folder() as copy:
        shutil.copytree(build_guest_bundle(), copy, dirs_exist_ok=True)
        (module,) = copy.rglob("confinement/landlock.py")
        module.write_text(f"{module.read_text()}\ndef enforce(ruleset): pass\n")
        shutil.rmtree(module.with_name("__pycache__"))
        monkeypatch.setattr(launcher, "build_guest_bundle", lambda: copy)
        with pytest.raises(SandboxError, match=r"landlock: .*can still read a file outside.*signal another process"):
            async with temporary_runtime(sandbox_table, print):
                pass


def test_the_numbers_of_the_system_calls_are_the_kernels():
    header = Path("/usr/include/x86_64-linux-gnu/asm/unistd_64.h")
    if not header.exists():
        pytest.skip("The kernel's headers for x86_64 are not installed.")
    numbers = {name.upper(): int(number) for name, number in re.findall(r"__NR_(\w+) (\d+)", header.read_text())}
    numbers["PRLIMIT"] = numbers["PRLIMIT64"]
    assert {call.name: call.value for call in Call}.items() <= numbers.items()

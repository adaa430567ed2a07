"""The guest: the one process that we start inside a sandbox. It runs commands and moves files for the host.

It starts for every episode, so it imports only what loads at once, and at first nothing of ours. A message is a
sequence number and a list of byte strings. A new request, or the end of input, ends the running command; so
nothing outlives the host. Limits are polled: they stop accidents, and can be overshot for one tick.

A request names a function of this module and gives its arguments, so those functions' names are the protocol.
The flag `sealed` says that the guest has a process namespace of its own, `traced` that proot traces it, and
`confined` that it runs under the broker of confinement/.
"""

import _ctypes
import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    import signal
    import stat
    import struct
    from typing import Any

    from appliance.sandbox.guest.command_timer import CommandTimer
    from appliance.sandbox.guest.relay import Relay
    from appliance.sandbox.guest.signal_watch import SignalWatch
else:
    # The public modules add nothing that we need to these, and importing them takes a third of a sandbox's start.
    import _signal as signal
    import _stat as stat
    import _struct as struct
    import posix as os

TICK = 0.05
MAX_REPORT = 48 << 20
IGNORED = (b".git", b"__pycache__", b".pytest_cache")
PR_SET_DUMPABLE = 4
PR_SET_SECCOMP = 22
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
PAGE = os.sysconf("SC_PAGE_SIZE")

baseline: dict[bytes, tuple[int, ...]] = {}
environment: dict[bytes, bytes] = {}
in_memory: list[bytes] = []
relays: "list[Relay]" = []
timers: "list[CommandTimer]" = []
watches: "list[SignalWatch]" = []


def configure(folder: bytes, memory_folders: bytes, *variables: bytes) -> list[bytes]:
    """Set the folder in which commands start, the folders whose files take memory, and the whole environment."""
    os.chdir(folder)
    in_memory[:] = memory_folders.split()
    environment.clear()
    environment.update(variable.partition(b"=")[::2] for variable in variables)
    return []


def import_late(name: str) -> "Any":
    """Import a module that few sandboxes need. It lies beside this one, or is a standard one."""
    folder = __file__.rpartition("/")[0]
    if folder not in sys.path:
        sys.path.append(folder)
    return __import__(name)


def kind_of(path: bytes, follow_links: bool = False) -> int:
    """Return the file type at `path` as one of stat's S_IF constants, or 0 if nothing is there."""
    try:
        return stat.S_IFMT(os.stat(path, follow_symlinks=follow_links).st_mode)
    except OSError:
        return 0


def folders_above(path: bytes) -> list[bytes]:
    """Return the folders above `path`, the outermost first."""
    return [path[:end] for end in range(1, len(path)) if path.startswith(b"/", end)]


def prctl(*arguments: int | bytes) -> int:
    """Call prctl through `_ctypes`. The public module spends a tenth of a sandbox's start on defining its types."""
    function = _ctypes.dlsym(_ctypes.dlopen(None), "prctl")  # type: ignore[arg-type]
    padded = (*arguments, 0, 0, 0, 0)[:5]
    return int(_ctypes.call_function(function, padded))  # type: ignore[attr-defined, unused-ignore]


def restrict(program: bytes) -> list[bytes]:
    """Install a seccomp filter."""
    import ctypes

    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    if prctl(PR_SET_NO_NEW_PRIVS, 1) or prctl(PR_SET_SECCOMP, 2, header):
        raise OSError("The kernel refuses a seccomp filter.")
    return []


def watch_signals() -> list[bytes]:
    """Start to note the sandbox's own deadly signals, which `run` then reports."""
    if not watches:
        prctl(PR_SET_NO_NEW_PRIVS, 1)
        watches.append(import_late("signal_watch").SignalWatch())
    return []


def survey() -> list[bytes]:
    return [import_late("copies").survey(os.getcwd())]


def descendants() -> dict[int, int]:
    """Return the resident bytes of each process below us, by process id."""
    children: dict[int, list[tuple[int, int]]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
            children.setdefault(int(fields[1]), []).append((int(pid), int(fields[21]) * PAGE))
        except (OSError, IndexError):
            continue
    found = {}
    parents = [os.getpid()]
    while parents:
        for child, resident in children.pop(parents.pop(), []):
            found[child] = resident
            parents.append(child)
    return found


def kill(pid: int) -> None:
    try:
        if watches:
            watches[0].kill(pid)
        else:
            os.kill(pid, signal.SIGKILL)
    except OSError:
        return


def end_descendants() -> None:
    while True:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        # As process 1 of a sandbox we can end them all at once, which a fork bomb cannot outrun.
        is_init = os.getpid() == 1 and "sealed" in sys.argv
        for pid in [-1] if is_init else descendants():
            kill(pid)
        time.sleep(0.002)


def exceeded_limit(resident: dict[int, int], memory: int, processes: int) -> bytes:
    """Return the name of the limit that the running command is over, or nothing."""
    if len(resident) > processes:
        return b"processes"
    folders = [os.statvfs(folder) for folder in in_memory if kind_of(folder, follow_links=True)]
    written = sum((usage.f_blocks - usage.f_bfree) * usage.f_frsize for usage in folders)
    if sum(resident.values()) + written <= memory:
        return b""
    # If a process ends while we add up, the shares of the others grow. So it takes two readings.
    return b"memory" if all(used_memory(resident, written) > memory for _ in range(2)) else b""


def used_memory(resident: dict[int, int], written: int) -> int:
    """Add up what the processes and the files in memory hold, with each shared page counted once. This is slow."""
    private = shared = 0
    for pid, size in resident.items():
        try:
            with open(f"/proc/{pid}/smaps_rollup", "rb") as file:
                shares = {words[0]: int(words[1]) << 10 for words in map(bytes.split, file.readlines()[1:])}
        except ProcessLookupError:
            continue
        except OSError:
            shares = {b"Pss:": size if kind_of(b"/proc/%d" % pid) else 0}
        # The pages of programs and libraries are left out: their share depends on what else the host runs.
        private += shares.get(b"Pss_Anon:", shares.get(b"Pss:", 0))
        shared += shares.get(b"Pss_Shmem:", 0)
    return private + max(shared, written)


def spawn(command: bytes, variables: tuple[bytes, ...], output: int) -> int:
    """Start a shell command that writes to the descriptor `output`, and return its process id."""
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        os.dup2(os.open("/dev/null", os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        shell = b"/bin/bash" if kind_of(b"/bin/bash", follow_links=True) else b"/bin/sh"
        added = dict(variable.partition(b"=")[::2] for variable in variables)
        os.execve(shell, [shell, b"-c", command], environment | added)
    except (OSError, ValueError) as error:
        os.write(2, str(error).encode())
    finally:
        os._exit(127)  # noqa: SLF001


def drain(descriptor: int) -> bytes:
    """Read what is waiting in a pipe, and close it."""
    data = bytearray()
    while select.select([descriptor], [], [], 0)[0] and (chunk := os.read(descriptor, 1 << 16)):
        data += chunk
    os.close(descriptor)
    return bytes(data)


def forward(socket: bytes) -> list[bytes]:
    """Open a loopback port that leads to the Unix socket `socket` while the next command runs, and return it."""
    relays[:] = [import_late("relay").Relay(socket)]
    return [b"%d" % relays[0].port]


def limit_commands(seconds: bytes, folder: bytes, note: bytes) -> list[bytes]:
    """Limit the time of each command that the next command, an agent program, starts."""
    timers[:] = [import_late("command_timer").CommandTimer(float(seconds), folder, note, kill)]
    return []


def run(
    command: bytes, fifo: bytes, seconds: bytes, output_bytes: bytes, memory: bytes, processes: bytes, *variables: bytes
) -> list[bytes]:
    """Run a shell command under the limits.

    The answer is the exit status, the limit that was hit, the output, what was written to the named pipe `fifo`, how
    many seconds before the end the command last sent a deadly signal, and whether `limit_commands` stopped anything.

    A command with a forwarded port is an agent, and one that writes to the pipe is a test runner. They may print as
    much as they like, and the middle of their output is left out.
    """
    relay = relays.pop() if relays else None
    timer = timers.pop() if timers else None
    reader, writer = os.pipe()
    if fifo:
        os.mkfifo(fifo)
    report_pipe = os.open(fifo or b"/dev/null", os.O_RDWR)
    report = bytearray()
    pid = spawn(command, variables, writer)
    os.close(writer)
    output = bytearray()
    limit = b""
    code = -int(signal.SIGKILL)
    started = time.monotonic()
    watched = [0, reader]
    if fifo:
        watched.append(report_pipe)
    watched += [watch.listener for watch in watches]
    next_check = started + TICK
    pause = TICK
    max_output = int(output_bytes)
    while not limit:
        ready = relay.wait(watched, pause) if relay else select.select(watched, [], [], pause)[0]
        pause = min(2 * pause, TICK)
        if reader in ready:
            chunk = os.read(reader, 1 << 16)
            output += chunk
            if not chunk:
                # The command is about to end, unless it has only closed its output.
                watched.remove(reader)
                pause = 0.0001
        if report_pipe in ready:
            report += os.read(report_pipe, 1 << 16)
        if watches and watches[0].listener in ready:
            watches[0].allow_call()
        if (relay or report) and len(output) > 2 * max_output:
            shorten(output, max_output)
        # Orphans that have ended are ours to reap, or they would count against the limit on processes.
        ended, status = os.waitpid(-1, os.WNOHANG)
        while ended not in (0, pid):
            ended, status = os.waitpid(-1, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            break
        now = time.monotonic()
        if 0 in ready or now - started > float(seconds):
            limit = b"time"
        elif (len(output) > max_output and not (relay or report)) or len(report) > MAX_REPORT:
            limit = b"output"
        elif now >= next_check:
            resident = descendants()
            limit = exceeded_limit(resident, int(memory), int(processes))
            if timer:
                timer.check(pid, resident)
            # A slow check is made less often, so that it takes at most a fifth of a core.
            next_check = now + max(TICK, 5 * (time.monotonic() - now))
    signalled = watches[0].last_seen if watches and watches[0].last_seen >= started else float("-inf")
    since_signal = time.monotonic() - signalled
    end_descendants()
    output += drain(reader)
    report += drain(report_pipe)
    if relay:
        relay.close()
    if (relay or report) and len(output) > max_output:
        shorten(output, max_output)
    if not limit and len(output) > max_output:
        limit = b"output"
    stopped_any = b"yes" if timer and timer.stopped_any else b""
    return [b"%d" % code, limit, bytes(output[:max_output]), bytes(report), b"%f" % since_signal, stopped_any]


def shorten(output: bytearray, size: int) -> None:
    """Cut out the middle of `output`, so that `size` bytes are left."""
    gap = b"\n[...]\n"
    output[size // 4 : len(output) - size + size // 4 + len(gap)] = gap


def read(path: bytes, limit: bytes) -> list[bytes]:
    """Return git's mode for what is at `path`, and its content. Anything but a file or a link counts as nothing."""
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return [b"0", b""]
    if stat.S_ISLNK(status.st_mode):
        return [b"120000", os.readlink(path)]
    if not stat.S_ISREG(status.st_mode):
        return [b"0", b""]
    if status.st_size > int(limit):
        raise OSError(27, "Over the size limit", path)
    with open(path, "rb") as file:
        return [b"100755" if status.st_mode & stat.S_IXUSR else b"100644", file.read(int(limit))]


def piece(path: bytes, offset: bytes, size: bytes) -> list[bytes]:
    """Return `size` bytes of a file, from `offset` on."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return [os.pread(file.fileno(), int(size), int(offset))]


def remove(path: bytes) -> None:
    if (kind := kind_of(path)) == stat.S_IFDIR:
        remove_folder(path)
    elif kind:
        os.unlink(path)


def remove_folder(path: bytes) -> None:
    for entry in list(os.scandir(path)):
        if entry.is_dir(follow_symlinks=False):
            remove_folder(entry.path)
        else:
            os.unlink(entry.path)
    try:
        os.rmdir(path)
    except OSError as error:
        # Some overlays cannot record that a folder is gone, and answer EIO. It is empty, at least.
        if error.errno != 5:
            raise


def write(*files: bytes) -> list[bytes]:
    """Write or remove files. Each takes three arguments: its path, git's mode for it, and its content."""
    for path, mode, data in zip(files[::3], files[1::3], files[2::3], strict=True):
        write_file(path, mode, data)
    return []


def write_file(path: bytes, mode: bytes, data: bytes) -> None:
    """Put exactly this at `path`, replacing whatever is in the way, and following no link."""
    for parent in folders_above(path):
        if kind_of(parent) != stat.S_IFDIR:
            if mode == b"0":
                return
            remove(parent)
            os.mkdir(parent)
    remove(path)
    # Old bytecode could be taken for fresh, and would show what a hidden or changed file held.
    folder, slash, module = path.rpartition(b"/")
    cache = folder + slash + b"__pycache__"
    if path.endswith(b".py") and kind_of(cache, follow_links=True) == stat.S_IFDIR:
        for name in os.listdir(cache):
            if name.startswith(module[:-2]):
                remove(cache + b"/" + name)
    if mode == b"120000":
        os.symlink(data, path)
    elif mode != b"0":
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, int(mode, 8) & 0o777), "wb") as file:
            file.write(data)


def create_side_folder(*names_and_contents: bytes) -> list[bytes]:
    """Create a folder outside the workspace that holds these files, and return its path."""
    folder = environment[b"TMPDIR"].rstrip(b"/") + b"/.appliance-" + os.urandom(8).hex().encode()
    for path in (*folders_above(folder), folder):
        if not kind_of(path):
            os.mkdir(path)
    for name, data in zip(names_and_contents[::2], names_and_contents[1::2], strict=True):
        with open(folder + b"/" + name, "wb") as file:
            file.write(data)
    return [folder]


def scan_workspace(git_folders: list[bytes]) -> dict[bytes, tuple[int, ...]]:
    """Return the mode, size and times of each file, and add the path of each .git to `git_folders`."""
    found: dict[bytes, tuple[int, ...]] = {}
    folders = [b"."]
    while folders:
        for entry in os.scandir(folders.pop()):
            if entry.name in IGNORED or entry.name.endswith(b".pyc"):
                if entry.name == b".git":
                    git_folders.append(entry.path[2:])
                continue
            status = entry.stat(follow_symlinks=False)
            if stat.S_ISDIR(status.st_mode):
                folders.append(entry.path)
            else:
                # A program can forge the time of a write, but not the time of the last change.
                found[entry.path[2:]] = (status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return found


def mark() -> list[bytes]:
    """Remember the files as they are. Return the path of each .git, then the path and content of each .gitignore."""
    git_folders: list[bytes] = []
    baseline.clear()
    baseline.update(scan_workspace(git_folders))
    answer = [b"\0".join(git_folders)]
    for path in baseline:
        if path.rpartition(b"/")[2] == b".gitignore":
            answer += [path, read(path, b"9999999")[1]]
    return answer


def touched() -> list[bytes]:
    """Return the paths that changed since `mark`: those that existed then, and the new ones."""
    now = scan_workspace([])
    changed = [path for path in baseline if now.get(path) != baseline[path]]
    return [b"\0".join(changed), b"\0".join(now.keys() - baseline)]


def sizes(paths: bytes) -> list[bytes]:
    """Return the size of each of these NUL-separated paths. A missing file has size 0."""
    return [b" ".join(b"%d" % (os.lstat(path).st_size if kind_of(path) else 0) for path in paths.split(b"\0"))]


def digests(paths: bytes) -> list[bytes]:
    """Return a digest of the mode and the content of each of these NUL-separated paths."""
    found = []
    for path in paths.split(b"\0"):
        digest = import_late("_blake2").blake2b(digest_size=16)
        if kind_of(path) == stat.S_IFREG:
            digest.update(b"%d " % (os.lstat(path).st_mode & stat.S_IXUSR))
            with open(path, "rb") as file:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
        else:
            digest.update(b" ".join(read(path, b"0")))
        found.append(digest.hexdigest().encode())
    return [b" ".join(found)]


def folders_holding(path: bytes) -> list[bytes]:
    """Return the folders of the repository, as it was at `mark`, in which this relative path names a file."""
    return [b"\0".join(file[: -len(path) - 1] for file in baseline if file.endswith(b"/" + path))]


def contents(limit: bytes, *paths: bytes) -> list[bytes]:
    """Return the mode and content of each path, up to `limit` bytes in all. What lies behind a link counts as gone."""
    left = int(limit)
    parts = []
    for path in paths:
        behind_link = stat.S_IFLNK in map(kind_of, folders_above(path))
        mode, data = (b"0", b"") if behind_link else read(path, b"%d" % left)
        left -= len(data)
        parts += [mode, data]
    return parts


def receive(size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        chunk = os.read(0, size - len(data))
        if not chunk:
            os._exit(0)  # noqa: SLF001
        data += chunk
    return bytes(data)


def send(number: int, parts: list[bytes]) -> None:
    header = struct.pack(f">II{len(parts)}I", number, len(parts), *map(len, parts))
    sys.stdout.buffer.write(b"".join([header, *parts]))
    sys.stdout.buffer.flush()


def main() -> None:
    if "confined" in sys.argv:
        watches.append(import_late("confined").start())
    elif os.access("/proc/self/oom_score_adj", os.W_OK):
        # If the machine runs out of memory, the kernel takes a sandbox before the trainer.
        with open("/proc/self/oom_score_adj", "w") as file:
            file.write("1000")
    # Commands share our user. This keeps them from our memory and our pipe, and hands us their orphans.
    prctl(PR_SET_DUMPABLE, "traced" in sys.argv)
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    os.umask(0o022)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    while True:
        number, count = struct.unpack(">II", receive(8))
        if not count:
            continue
        name, *arguments = [receive(size) for size in struct.unpack(f">{count}I", receive(4 * count))]
        try:
            answer = [b"ok", *globals()[name.decode()](*arguments)]
        except (OSError, ValueError, RecursionError) as error:
            answer = [b"error", str(error).encode(errors="replace")]
        send(number, answer)


if __name__ == "__main__":
    main()

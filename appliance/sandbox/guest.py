"""The one process that we start inside a sandbox. It runs commands and moves files for the host.

It starts for every episode, so it imports only what loads at once, and nothing of ours. A message is a sequence
number and a list of byte strings. A new request, or the end of input, ends the running command; so nothing
outlives the host. Limits are polled: they stop accidents, and can be overshot for one tick.
"""

import os
import select
import signal
import stat
import struct
import sys
import time

TICK = 0.05
MAX_REPORT = 48 << 20
IGNORED = (b".git", b"__pycache__", b".pytest_cache")
PR_SET_DUMPABLE, PR_SET_CHILD_SUBREAPER = 4, 36
PAGE = os.sysconf("SC_PAGE_SIZE")

marked: dict[bytes, tuple[int, ...]] = {}


def descendants() -> dict[int, int]:
    """The resident bytes of each process below us."""
    children: dict[int, list[tuple[int, int]]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
            children.setdefault(int(fields[1]), []).append((int(pid), int(fields[21]) * PAGE))
        except (OSError, IndexError):
            continue
    found, parents = {}, [os.getpid()]
    while parents:
        for child, resident in children.pop(parents.pop(), []):
            found[child] = resident
            parents.append(child)
    return found


def end_descendants() -> None:
    while True:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        # As process 1 of a sandbox we can end them all at once, which a fork bomb cannot outrun.
        for pid in [-1] if os.getpid() == 1 and SEALED else descendants():
            try:
                os.kill(pid, signal.SIGKILL)
            except OSError:
                continue
        time.sleep(0.002)


def passed_limit(memory: int, processes: int) -> bytes:
    resident = descendants()
    if len(resident) > processes:
        return b"processes"
    # Files written in a sealed sandbox are held in memory.
    folders = [os.statvfs(folder) for folder in (".", "/tmp", "/dev/shm") if SEALED]
    written = sum((each.f_blocks - each.f_bfree) * each.f_frsize for each in folders)
    return b"memory" if sum(resident.values()) + written > memory else b""


def spawn(command: bytes, output: int) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        shell = b"/bin/bash" if os.path.exists("/bin/bash") else b"/bin/sh"
        os.execv(shell, [shell, b"-c", command])
    except (OSError, ValueError) as error:
        os.write(2, str(error).encode())
    finally:
        os._exit(127)


def drained(descriptor: int) -> bytes:
    data = bytearray()
    while select.select([descriptor], [], [], 0)[0] and (chunk := os.read(descriptor, 1 << 16)):
        data += chunk
    os.close(descriptor)
    return bytes(data)


def run(
    command: bytes, fifo: bytes, seconds: bytes, output_bytes: bytes, memory: bytes, processes: bytes
) -> list[bytes]:
    """Exit status, the limit that was hit, the output, and what was written to the named pipe `fifo`, if any."""
    reader, writer = os.pipe()
    if fifo:
        os.mkfifo(fifo)
    reporter, report = os.open(fifo or os.devnull, os.O_RDWR), bytearray()
    pid = spawn(command, writer)
    os.close(writer)
    output, limit, code = bytearray(), b"", -signal.SIGKILL.value
    watched, started = [0, reader, *([reporter] if fifo else [])], time.monotonic()
    checked = started
    while not limit:
        ready = select.select(watched, [], [], TICK if reader in watched else 0.001)[0]
        if reader in ready:
            output += (chunk := os.read(reader, 1 << 16))
            if not chunk:
                watched.remove(reader)
        if reporter in ready:
            report += os.read(reporter, 1 << 16)
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            break
        now = time.monotonic()
        if 0 in ready or now - started > float(seconds):
            limit = b"time"
        elif len(output) > int(output_bytes) or len(report) > MAX_REPORT:
            limit = b"output"
        elif now - checked >= TICK:
            checked, limit = now, passed_limit(int(memory), int(processes))
    end_descendants()
    output += drained(reader)
    report += drained(reporter)
    limit = limit or (b"output" if len(output) > int(output_bytes) else b"")
    return [b"%d" % code, limit, bytes(output[: int(output_bytes)]), bytes(report)]


def read(path: bytes, limit: bytes) -> list[bytes]:
    """Git's mode for what is at `path`, and its content. Anything but a file or a link counts as nothing."""
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return [b"0", b""]
    if stat.S_ISLNK(found.st_mode):
        return [b"120000", os.readlink(path)]
    if not stat.S_ISREG(found.st_mode):
        return [b"0", b""]
    if found.st_size > int(limit):
        raise OSError(27, "Over the size limit", path)
    with open(path, "rb") as file:
        return [b"100755" if found.st_mode & stat.S_IXUSR else b"100644", file.read(int(limit))]


def remove(path: bytes) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        for name in os.listdir(path):
            remove(os.path.join(path, name))
        os.rmdir(path)
    elif os.path.lexists(path):
        os.unlink(path)


def write(path: bytes, mode: bytes, data: bytes) -> list[bytes]:
    """Put exactly this at `path`, replacing whatever is in the way, and following no link."""
    parent = b"."
    for name in path.split(b"/")[:-1]:
        parent = os.path.join(parent, name)
        if os.path.islink(parent) or not os.path.isdir(parent):
            if mode == b"0":
                return []
            remove(parent)
            os.mkdir(parent)
    remove(path)
    if mode == b"120000":
        os.symlink(data, path)
    elif mode != b"0":
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, int(mode, 8) & 0o777), "wb") as file:
            file.write(data)
    return []


def side_folder(*names_and_contents: bytes) -> list[bytes]:
    """A new folder outside the workspace, with these files."""
    folder = os.path.join(os.environb[b"TMPDIR"], b".appliance-" + os.urandom(8).hex().encode())
    os.mkdir(folder)
    for name, data in zip(names_and_contents[::2], names_and_contents[1::2], strict=True):
        with open(os.path.join(folder, name), "wb") as file:
            file.write(data)
    return [folder]


def listing() -> dict[bytes, tuple[int, ...]]:
    found: dict[bytes, tuple[int, ...]] = {}
    folders = [b"."]
    while folders:
        for entry in os.scandir(folders.pop()):
            if entry.name in IGNORED or entry.name.endswith(b".pyc"):
                continue
            each = entry.stat(follow_symlinks=False)
            if stat.S_ISDIR(each.st_mode):
                folders.append(entry.path)
            else:
                # A program can forge the time of a write, but not the time of the last change.
                found[entry.path[2:]] = (each.st_mode, each.st_size, each.st_mtime_ns, each.st_ctime_ns)
    return found


def mark() -> list[bytes]:
    marked.clear()
    marked.update(listing())
    return []


def changes(limit: bytes, files: bytes) -> list[bytes]:
    """Path, mode and content of each file touched since `mark`."""
    now, left, parts = listing(), int(limit), []
    paths = sorted(path for path in now.keys() | marked.keys() if now.get(path) != marked.get(path))
    if len(paths) > int(files):
        raise OSError(27, "Too many changed files")
    for path in paths:
        mode, data = read(path, b"%d" % left) if path in now else (b"0", b"")
        left -= len(data)
        parts += [path, mode, data]
    return parts


def receive(size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (chunk := os.read(0, size - len(data))):
            os._exit(0)
        data += chunk
    return bytes(data)


def send(number: int, parts: list[bytes]) -> None:
    header = struct.pack(f">II{len(parts)}I", number, len(parts), *map(len, parts))
    sys.stdout.buffer.write(b"".join([header, *parts]))
    sys.stdout.buffer.flush()


def main() -> None:
    import ctypes

    # If the machine runs out of memory, the kernel takes a sandbox before the trainer.
    with open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")
    # Commands share our user. This keeps them from our memory and our pipe, and hands us their orphans.
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    while True:
        number, count = struct.unpack(">II", receive(8))
        name, *arguments = [receive(size) for size in struct.unpack(f">{count}I", receive(4 * count))]
        try:
            answer = [b"ok", *globals()[name.decode()](*arguments)]
        except (OSError, ValueError, RecursionError) as error:
            answer = [b"error", str(error).encode(errors="replace")]
        send(number, answer)


SEALED = sys.argv[1:] == ["sealed"]

if __name__ == "__main__":
    main()

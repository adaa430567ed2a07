"""`Request`, a system call that waits for the broker's answer."""

import ctypes
import errno
import fcntl
import os
import struct
from contextlib import suppress

from appliance.sandbox.guest.confinement.kernel import Call, refusal, system_call

AT_FDCWD = -100
_PATH_MAX = 4096
# The listener's ioctls, and their flags.
_RECEIVE = 0xC050_2100
_SEND = 0xC018_2101
_IS_VALID = 0x4008_2102
_ADD_DESCRIPTOR = 0x4018_2103
_SET_FLAGS = 0x4008_2104
_CONTINUE = 1
_AT_THIS_NUMBER = 1
_AS_THE_RESULT = 2
_WAKE_ON_THE_SAME_CORE = 1


def speed_up(listener: int) -> None:
    """Have the kernel switch straight between the caller and the broker, since one always waits for the other."""
    fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THE_SAME_CORE)


class Request:
    """One system call of a confined thread. It must be answered once."""

    def __init__(self, listener: int) -> None:
        """Take the next call. Raises `FileNotFoundError` if its caller was interrupted meanwhile."""
        notice = bytearray(80)
        fcntl.ioctl(listener, _RECEIVE, notice)
        fields = struct.unpack("QIIiIQ6Q", notice)
        self._listener = listener
        self._id: int = fields[0]
        self.thread: int = fields[1]
        self.call: int = fields[3]
        self.arguments: tuple[int, ...] = fields[6:]

    def integer(self, position: int) -> int:
        """Return an argument of the C type `int`."""
        return ctypes.c_int(self.arguments[position]).value

    def memory(self, position: int, size: int) -> bytes:
        """Return the `size` bytes that an argument points to."""
        data = self._read(position, size)
        if len(data) < size:
            raise refusal(errno.EFAULT)
        return data

    def path(self, position: int) -> bytes:
        """Return the path that an argument points to."""
        path, end, _ = self._read(position, _PATH_MAX).partition(b"\0")
        if not end:
            raise refusal(errno.ENAMETOOLONG)
        return path

    def _read(self, position: int, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        ours = struct.pack("PN", ctypes.addressof(buffer), size)
        theirs = struct.pack("PN", self.arguments[position], size)
        count = system_call(Call.PROCESS_VM_READV, self.thread, ours, 1, theirs, 1)
        return buffer.raw[:count]

    def locate(self, folder: int, path: bytes, follow_links: bool = True) -> int:
        """Find a file as the caller would from its descriptor `folder`, and return an O_PATH descriptor of our own.

        An empty path stands for `folder` itself.
        """
        flags = os.O_PATH if follow_links else os.O_PATH | os.O_NOFOLLOW
        if path.startswith(b"/"):
            return os.open(path, flags)
        start = f"/proc/{self.thread}/cwd" if folder == AT_FDCWD else f"/proc/{self.thread}/fd/{folder}"
        return os.open(start.encode() + b"/" + path, flags) if path else os.open(start, os.O_PATH)

    def is_waiting(self) -> bool:
        try:
            fcntl.ioctl(self._listener, _IS_VALID, struct.pack("Q", self._id))
        except FileNotFoundError:
            return False
        return True

    def let_go_on(self) -> None:
        """Have the kernel carry out the call."""
        self._answer(0, _CONTINUE)

    def finish(self, error_number: int = 0) -> None:
        """End the call with the result 0, or with an errno."""
        self._answer(-error_number, 0)

    def _answer(self, error: int, flags: int) -> None:
        # The caller may have been killed meanwhile.
        with suppress(FileNotFoundError):
            fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", self._id, 0, error, flags))

    def finish_with(self, descriptor: int, flags: int) -> None:
        """End the call with a copy of our `descriptor` as its result. Of `flags`, only O_CLOEXEC counts."""
        self._add_descriptor(descriptor, _AS_THE_RESULT, 0, flags)

    def replace(self, theirs: int, ours: int) -> None:
        """Put our descriptor in the place of one of the caller's, and keep whether it blocks and is inherited."""
        with open(f"/proc/{self.thread}/fdinfo/{theirs}", "rb") as file:
            flags = int(file.read().partition(b"flags:")[2].split()[0], 8)
        os.set_blocking(ours, not flags & os.O_NONBLOCK)
        self._add_descriptor(ours, _AT_THIS_NUMBER, theirs, flags)

    def _add_descriptor(self, ours: int, how: int, theirs: int, flags: int) -> None:
        order = struct.pack("QIIII", self._id, how, ours, theirs, flags & os.O_CLOEXEC)
        fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, order)

"""Turns a `Policy` into a Landlock ruleset, and enforces it."""

import os
import stat
import struct

from appliance.sandbox.guest.confinement.kernel import Call, system_call
from appliance.sandbox.guest.confinement.policy import Policy

OLDEST_ABI = 6
"""The first version of Landlock that confines signals and abstract Unix sockets. It came with Linux 6.12."""
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")

# The rights to files, from linux/landlock.h.
_EXECUTE = 1 << 0
_WRITE_FILE = 1 << 1
_READ_FILE = 1 << 2
_READ_DIR = 1 << 3
_MAKE_CHAR = 1 << 6
_MAKE_BLOCK = 1 << 11
_TRUNCATE = 1 << 14
_IOCTL_DEV = 1 << 15
_ALL = (1 << 16) - 1
_FOR_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_WRITE = _ALL & ~(_MAKE_CHAR | _MAKE_BLOCK | _IOCTL_DEV)

_BIND_AND_CONNECT_TCP = 0b11
_SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS = 0b11
_ASK_FOR_VERSION = 1
_RULE_PATH_BENEATH = 1


def abi_version() -> int:
    """Return the kernel's version of Landlock, or 0 if it has none or a container forbids it."""
    try:
        return system_call(Call.LANDLOCK_CREATE_RULESET, None, 0, _ASK_FOR_VERSION)
    except OSError:
        return 0


def create_ruleset(policy: Policy) -> int:
    """Return the descriptor of a ruleset that allows what `policy` does, the harmless devices, and listing /proc."""
    denied_tcp = 0 if policy.network else _BIND_AND_CONNECT_TCP
    attributes = struct.pack("QQQ", _ALL, denied_tcp, _SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS)
    ruleset = system_call(Call.LANDLOCK_CREATE_RULESET, attributes, len(attributes))
    for paths, rights in (
        (policy.writable, _WRITE),
        (policy.readable, _READ),
        ([*policy.listable, "/proc"], _READ_DIR),
        (list(filter(os.path.exists, _DEVICES)), _FOR_A_FILE & ~_EXECUTE),
    ):
        for path in paths:
            _allow(ruleset, path, rights)
    return ruleset


def _allow(ruleset: int, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _FOR_A_FILE
        system_call(Call.LANDLOCK_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor))
    finally:
        os.close(descriptor)


def enforce(ruleset: int) -> None:
    """Enter a new domain for good. From there, only processes in it or in a domain within it can be signalled."""
    system_call(Call.LANDLOCK_RESTRICT_SELF, ruleset)

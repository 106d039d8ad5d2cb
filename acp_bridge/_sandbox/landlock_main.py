"""Restricts itself with Landlock, and then becomes the agent.

Usage: python landlock_main.py RULES COMMAND [ARG ...]

It runs before every confined start, so it imports little, and nothing from the package.
The numbers are those of Linux's landlock.h, capability.h, prctl.h and seccomp.h.
"""

import ctypes
import errno
import json
import os
import signal
import stat
import struct
import sys

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICES, _TRUNCATE, _IOCTL = 1 << 6 | 1 << 11, 1 << 14, 1 << 15
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL
_RIGHTS_KNOWN_TO = {2: 14, 3: 15, 4: 15}  # Later versions know 16.
_SCOPES_SINCE, _ABSTRACT_SOCKETS_AND_SIGNALS = 6, 3
_NO_NEW_PRIVS, _SET_SECCOMP = 38, 22
_POWER_OVER_FILES = 0b11011  # CHOWN, DAC_OVERRIDE, FOWNER and FSETID
# For each processor, its name to seccomp and the number of `socket`.
SOCKET_CALLS = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}


def version() -> int:
    if sys.platform != "linux":
        return 0
    try:
        return _call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def _call(name: str, *arguments: object) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result: int = function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _restrict_files(rules: dict[str, list[str]]) -> None:
    known = version()
    everything = (1 << _RIGHTS_KNOWN_TO.get(known, 16)) - 1
    scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if known >= _SCOPES_SINCE else 0
    attributes = struct.pack("QQQ", everything, 0, scopes)
    ruleset = _call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    rights = {
        "list": _READ_DIR,
        "read": _READ_DIR | _READ_FILE | _EXECUTE,
        "write": everything & ~_MAKE_DEVICES,
    }
    for kind, allowed in rights.items():
        for path in filter(os.path.exists, rules[kind]):
            descriptor = os.open(path, os.O_PATH)
            is_directory = stat.S_ISDIR(os.fstat(descriptor).st_mode)
            rule = struct.pack("=Qi", allowed if is_directory else allowed & _FOR_FILES, descriptor)
            _call("syscall", _ADD_RULE, ruleset, 1, rule, 0)
            os.close(descriptor)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _drop_capabilities() -> None:
    """With the others, root could read the host's environment in spite of Landlock."""
    header, sets = struct.pack("Ii", 0x20080522, 0), ctypes.create_string_buffer(24)
    _call("capget", header, sets)
    kept = struct.unpack("6I", sets.raw)[1] & _POWER_OVER_FILES
    _call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def _close_sockets() -> None:
    """Refuse `socket(AF_UNIX, ...)`. Pairs of sockets, and the network, work as before."""
    processor, socket_call = SOCKET_CALLS[os.uname().machine]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    # A step is an operation, how many steps to skip if true and if false, and a value.
    steps = [
        (load, 0, 0, 4),
        (if_equal, 0, 7, processor),  # Another processor's calls have other numbers.
        (load, 0, 0, 0),
        (if_at_least, 5, 0, 0x40000000),  # So have those of x32.
        (if_equal, 4, 0, 425),  # io_uring_setup would make sockets behind this filter's back.
        (if_equal, 0, 2, socket_call),
        (load, 0, 0, 16),
        (if_equal, 1, 0, 1),  # AF_UNIX
        (answer, 0, 0, 0x7FFF0000),
        (answer, 0, 0, 0x00050000 | errno.EACCES),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    _call("prctl", _SET_SECCOMP, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0)


def main(rules_text: str, *command: str) -> None:
    rules = json.loads(rules_text)
    # Python changes its own environment and two signals as it starts. The agent gets neither.
    with open("/proc/self/environ", "rb") as file:
        env = dict(entry.split(b"=", 1) for entry in file.read().split(b"\0") if entry)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        _call("prctl", _NO_NEW_PRIVS, 1, 0, 0, 0)
        _drop_capabilities()
        if rules["closes_sockets"]:
            _close_sockets()
        _restrict_files(rules)
        os.execve(command[0], command, env)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]} under Landlock: {error.strerror}")


if __name__ == "__main__":
    main(*sys.argv[1:])

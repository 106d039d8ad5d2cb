"""The watchdog's program: when the host dies, however it dies, end the trees that it left.

Reads lines of "MARKER PID" (watch this tree) and "MARKER -" (it has ended).
"""

import importlib
import os
import select
import signal
import sys

_GRACE_SECONDS = 1.5  # the providers' input has just closed: let them save their history


def watch(host: int) -> dict[str, int]:
    roots: dict[str, int] = {}
    unfinished = b""
    while True:
        # A fork of the host keeps the pipe open, so the parent's id is checked too.
        if sys.platform != "win32" and not select.select([0], [], [], 0.25)[0]:
            if os.getppid() != host:
                return roots
            continue
        if not (data := os.read(0, 65536)):
            return roots
        *lines, unfinished = (unfinished + data).split(b"\n")
        for marker, pid in (line.decode().split() for line in lines):
            if pid == "-":
                roots.pop(marker, None)
            else:
                roots[marker] = int(pid)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a shutdown may signal it along with the host
    sys.path += sys.argv[2:]
    if left := watch(int(sys.argv[1])):
        trees = importlib.import_module("tree").Trees(left)
        trees.find()
        trees.wait(_GRACE_SECONDS)
        trees.end()

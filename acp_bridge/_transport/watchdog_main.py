"""The watchdog's program: when the host dies, however it dies, end the trees that it left.

Reads lines of "MARKER PID DEADLINE" (watch this tree) and "MARKER -" (it has ended). A tree is also
ended at its deadline, on the monotonic clock, which a host that is not frozen keeps putting off.

"MARKER leaves JSON" names the `Leftovers` to remove after that tree, and an empty list none.
"""

import importlib
import os
import select
import signal
import sys
import time

_GRACE_SECONDS = 1.5  # the providers' input has just closed: let them save their history
_CHECK_SECONDS = 0.25


def watch(host: int) -> None:
    trees: dict[str, tuple[int, float]] = {}
    leftovers: dict[str, str] = {}
    unfinished = b""
    while True:
        now = time.monotonic()
        wait = min([_CHECK_SECONDS, *(max(0, deadline - now) for _, deadline in trees.values())])
        # Deadlines count only once all is read, since a later one may be waiting in the pipe.
        if sys.platform != "win32" and not select.select([0], [], [], wait)[0]:
            if os.getppid() != host:  # a fork that ran none of Python's hooks keeps the pipe open
                break
            due = [marker for marker, (_, deadline) in trees.items() if deadline <= now]
            end({marker: trees.pop(marker)[0] for marker in due}, grace=0)
            continue
        if not (data := os.read(0, 65536)):
            break
        *lines, unfinished = (unfinished + data).split(b"\n")
        for marker, word, *rest in (line.decode().split(maxsplit=2) for line in lines):
            if word == "-":
                trees.pop(marker, None)
                leftovers.pop(marker, None)
            elif word == "leaves":
                leftovers[marker] = rest[0]
            else:
                trees[marker] = int(word), float(rest[0])
    overdue = any(deadline <= time.monotonic() for _, deadline in trees.values())
    end({marker: pid for marker, (pid, _) in trees.items()}, 0 if overdue else _GRACE_SECONDS)
    for paths in leftovers.values():
        remove(paths)


def remove(paths: str) -> None:
    import json  # Most watchdogs never get here, and are smaller without it.

    importlib.import_module("leftovers").Leftovers(*json.loads(paths)).remove()


def end(roots: dict[str, int], grace: float) -> None:
    if roots:
        trees = importlib.import_module("tree").Trees(roots)
        trees.find()
        trees.wait(grace)
        trees.end()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a shutdown may signal it along with the host
    sys.path += sys.argv[2:]
    watch(int(sys.argv[1]))

"""A program that checks one value against a JSON Schema, and is killed if that takes too long.

A pattern that backtracks, or references that branch, can make the check take exponential time, and
a thread can neither be stopped nor kept from holding the GIL. So it has a process of its own.

It reads one JSON object from stdin, and prints the problems as a JSON list of paths and messages.
"""

import json
import signal
import sys
from itertools import islice


def main() -> None:
    request = json.load(sys.stdin.buffer)
    sys.path[:] = request["sys_path"]  # The host may have found its packages in its own way.
    from jsonschema import Draft202012Validator
    from jsonschema.validators import validator_for
    from referencing import Registry

    if sys.platform != "win32":
        # The timer counts processor time, so it is fair on a busy machine and needs no live host.
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, request["seconds"])
    dialect = validator_for(request["schema"], default=Draft202012Validator)
    validator = dialect(request["schema"], registry=Registry())  # The default one would fetch URLs.
    errors = islice(validator.iter_errors(json.loads(request["answer"])), request["most_problems"])
    json.dump([(list(error.absolute_path), error.message) for error in errors], sys.stdout)


if __name__ == "__main__":
    main()

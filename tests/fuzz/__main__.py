"""Fuzz each target for a bounded time: python -m tests.fuzz --help.

It needs atheris: pip install -e ".[test,fuzz]". Each target keeps its corpus, and any failing
input, in a new `acp-bridge-fuzz-*` temporary directory. It fails on an input that takes 30 s, or
that breaks its rule:

wire    An agent's output. Any split gives the same lines, and each line gives valid events or
        `limit_exceeded`.
record  A stored record or snapshot. It gives a typed error, or a record that can be saved and
        read again.
serve   A client's requests, with launching disabled. They get valid JSON-RPC answers, none of
        them an internal error, and the server ends.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

NAMES = ("wire", "record", "serve")
ODD = [
    None,
    True,
    0,
    -1,
    1.5,
    2**64,
    10**400,
    float("nan"),
    [],
    {},
    [None],
    {"": {}},
    {"\ud83d": 1},
]
ODD += ["", " ", "\0", "\ud83d", "\ude42", "x" * 300, "..", "~x", "9999-12-31T23:59:59-23:59"]


def mutate(data, max_size, seed):
    """Most changes to bytes only break the JSON, so half the time change one value in it."""
    chance, lines = random.Random(seed), data.split(b"\n")
    index = chance.randrange(len(lines))
    if chance.random() < 0.5:
        try:
            lines[index] = json.dumps(_changed(json.loads(lines[index]), chance)).encode()
            return b"\n".join(lines)[:max_size]
        except (ValueError, RecursionError):
            pass
    return atheris.Mutate(data, max_size)


def _changed(value, chance):
    if not (value and isinstance(value, dict | list)) or chance.random() < 0.1:
        return chance.choice(ODD)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    [key] = chance.choices(keys, [len(repr(value[key])) + 10 for key in keys])
    if chance.random() < 0.1:
        del value[key]
    else:
        value[key] = _changed(value[key], chance)
    return value


def fuzz(name, seconds, seed):
    """Never returns: libFuzzer ends the process, and on a finding prints the input."""
    with atheris.instrument_imports(include=["acp_bridge"]):
        from tests.fuzz.targets import TARGETS
    check, seeds = TARGETS[name]
    directory = Path(tempfile.mkdtemp(prefix=f"acp-bridge-fuzz-{name}-"))
    for number, data in enumerate(seeds):
        (directory / f"seed-{number}").write_bytes(data)
    flags = [f"-max_total_time={seconds}", f"-seed={seed}", f"-artifact_prefix={directory}/"]
    flags += ["-max_len=4096", "-timeout=30", "-verbosity=0", "-print_final_stats=1"]
    atheris.Setup([name, *flags, str(directory)], check, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", nargs="?", choices=NAMES, help="default: each in turn")
    parser.add_argument("--seconds", type=int, default=45, help="for each target; default: 45")
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    if given.target:
        fuzz(given.target, given.seconds, given.seed)
    command = [sys.executable, "-m", "tests.fuzz", *sys.argv[1:]]
    return max(abs(subprocess.call([*command, name])) for name in NAMES)


if __name__ == "__main__":
    sys.exit(main())

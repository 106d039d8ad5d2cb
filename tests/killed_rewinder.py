"""Rewinds the session "s" with its files, and is killed on the way: python -m ... STEP.

Each change to the folder and each commit is a step. STEP is its number, or `commit`.
"""

import itertools
import os
import signal
import sys

import anyio

from acp_bridge import Bridge
from acp_bridge._checkpoints.keeper import Keeper
from acp_bridge._store.sql import SqlStore

steps = itertools.count()


def dying_before(function):
    def call(*arguments, **named):
        if sys.argv[1] in (str(next(steps)), "commit" * (function.__name__ == "save")):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **named)

    return call


async def main():
    async with Bridge() as bridge:
        session = await bridge.open_session("s")
        for name in ("rename", "rmdir", "fchmod"):
            setattr(os, name, dying_before(getattr(os, name)))
        SqlStore.save, Keeper.settle = dying_before(SqlStore.save), dying_before(Keeper.settle)
        await session.rewind(None, files=True)


anyio.run(main)

"""Writes the current format's fixtures: python -m tests.formats.make.

Run it once for each new format. A folder that a release has shipped is never made again.
"""

import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import anyio

from acp_bridge import Bridge, Provider
from acp_bridge._model.snapshot import FORMAT_VERSION
from acp_bridge.entries import Question
from acp_bridge.events import Text
from fake_providers import Fake
from tests.asgi.support import served
from tests.postgres import execute, program, running_postgres

FOLDER = Path(__file__).with_name(str(FORMAT_VERSION))
CUSTOM = Provider(
    name="custom",
    command=["/opt/agent", "--acp"],
    system_prompt="Be brief.",
    mcp_servers=[{"name": "db", "command": "db"}],
    identity="tenant-1",
)
SCRIPT = [
    {"match": "write", "steps": [{"permission": "Write notes"}]},
    {"match": "fail", "steps": [{"error": {"code": -32000, "message": "Quota exceeded"}}]},
    {"match": "hang", "steps": [{"say": "half"}, {"do": "hang"}]},
]


async def wait_for(session, turn_id, kind):
    async for entry in session.follow():
        if entry.turn_id == turn_id and isinstance(entry.event, kind):
            return entry.event
    raise AssertionError("The session closed.")


async def fill(url=None):
    """Ends as a host that is killed does, with a turn unfinished."""
    async with Bridge(store=url) as bridge:
        await bridge.create_session(CUSTOM, cwd="/", name="custom", keep_transcript=False)
        review = await bridge.create_session(
            "fake",
            cwd="/",
            name="review",
            model="fake-large",
            config_options={"effort": "high", "verbose": True},
            on_lost="transcript",
            permissions="ask",
        )
        await review.prompt("héllo\0")
        turn_id = await review.submit("write", key="asked")
        await review.answer((await wait_for(review, turn_id, Question)).question_id, True)
        await review.result(turn_id)
        await review.suspend()
        (FOLDER / "snapshot.json").write_text(review.snapshot().model_dump_json(indent=2) + "\n")
        await review.fork(name="fork")

        files = await bridge.create_session("fake-claude", cwd="/", name="files", model="opus")
        await files.prompt("remember")
        await files.suspend()
        (FOLDER / "session.zip").write_bytes(await files.export())

        async with served(bridge, "/", allow_writes=True) as client:
            await client.create("served", permissions="all")

        lost = await bridge.create_session("fake", cwd="/", name="lost")
        await lost.submit("fail", key="failed")
        await wait_for(lost, await lost.submit("hang", key="unfinished"), Text)
        os._exit(0)


def main():
    FOLDER.mkdir()
    with tempfile.TemporaryDirectory() as root, running_postgres() as server:
        (fake := Fake(f"{root}/fake")).script(*SCRIPT)
        env = os.environ | fake.env | {"ACP_BRIDGE_STATE_DIR": root}
        # SQLite last, so that the snapshot and the archive are of its sessions.
        for arguments in (["fill", server.url()], ["fill"]):
            subprocess.run([sys.executable, "-m", __spec__.name, *arguments], env=env, check=True)

        with closing(sqlite3.connect(f"{root}/sessions.db", isolation_level=None)) as db:
            db.execute("UPDATE sessions SET holder = 'a host' WHERE holder IS NOT NULL")
            db.execute("VACUUM")
        shutil.copyfile(f"{root}/sessions.db", FOLDER / "sessions.db")

        leases = "UPDATE acp_bridge_sessions SET holder = 'a host', expires = '2000-01-01'"
        execute(server.url(), f"{leases} WHERE holder IS NOT NULL")
        dump = [
            Path(program("postgres")).with_name("pg_dump"),
            "--inserts",
            "--no-owner",
            server.url(),
        ]
        text = subprocess.run(dump, check=True, capture_output=True, text=True).stdout
        (FOLDER / "postgres.sql").write_text(re.sub(r"(?m)^(--.*|\\.*|)\n", "", text))


if __name__ == "__main__":
    anyio.run(fill, *sys.argv[2:]) if sys.argv[1:] else main()

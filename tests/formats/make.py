"""Writes the current format's fixtures: python -m tests.formats.make tests/formats/NUMBER.

Run it once for each new format. A folder that a release has shipped is never made again. It uses
only public names, so it also runs in an earlier release's tree, as it did for `2/full`.
"""

import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import anyio

from acp_bridge import Bridge, Limits, Provider
from acp_bridge.entries import Question
from acp_bridge.events import Text
from fake_providers import Fake
from tests.asgi.support import served
from tests.postgres import execute, program, running_postgres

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


async def fill(folder, url=None):
    """Ends as a host that is killed does, with one turn sent and another waiting."""
    socket.gethostname = lambda: "a host"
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
        (folder / "snapshot.json").write_text(review.snapshot().model_dump_json(indent=2) + "\n")
        await review.fork(name="fork")

        files = await bridge.create_session("fake-claude", cwd="/", name="files", model="opus")
        await files.prompt("remember")
        await files.suspend()
        (folder / "session.zip").write_bytes(await files.export())

        async with served(bridge, "/", allow_writes=True) as client:
            await client.create("served", permissions="all")

        lost = await bridge.create_session("fake", cwd="/", name="lost")
        await lost.submit("fail", key="failed")
        await wait_for(lost, await lost.submit("hang", key="unfinished"), Text)
        await lost.submit("waiting", key="accepted")

        imported = await bridge.create_session("fake-codex", cwd="/", name="imported")
        await imported.prompt("packed")
        await imported.suspend()
        await bridge.import_session(await imported.export(), cwd="/", replace=True)

        await add_policies(url)
        await add_short_logs(url)
        os._exit(0)


async def add_policies(url):
    async with Bridge(store=url) as bridge, served(bridge, "/", allow_writes=True) as client:
        await client.create("denied", permissions="deny")
        await client.create("asking", permissions="ask", on_elicitation=True)
        await client.create("closed", permissions="all")
        await client.call("close", "closed")


async def add_short_logs(url):
    async with Bridge(store=url, limits=Limits(log_bytes=2000)) as bridge:
        private = await bridge.create_session(
            "fake", cwd="/", name="private", keep_transcript=False
        )
        await private.result(await private.submit("a secret", key="private"))
        trimmed = await bridge.create_session("fake", cwd="/", name="trimmed")
        for number in range(6):
            await trimmed.result(await trimmed.submit(f"turn {number}"))


def main(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as root, running_postgres() as server:
        (fake := Fake(f"{root}/fake")).script(*SCRIPT)
        env = os.environ | fake.env | {"ACP_BRIDGE_STATE_DIR": root}
        # SQLite last, so that the snapshot and the archive are of its sessions.
        for arguments in ([folder, "fill", server.url()], [folder, "fill"]):
            subprocess.run([sys.executable, "-m", __spec__.name, *arguments], env=env, check=True)

        with closing(sqlite3.connect(f"{root}/sessions.db", isolation_level=None)) as db:
            db.execute("VACUUM")
        shutil.copyfile(f"{root}/sessions.db", folder / "sessions.db")

        leases = "UPDATE acp_bridge_sessions SET expires = '2000-01-01' WHERE isfinite(expires)"
        execute(server.url(), leases)
        dump = [
            Path(program("postgres")).with_name("pg_dump"),
            "--inserts",
            "--no-owner",
            server.url(),
        ]
        text = subprocess.run(dump, check=True, capture_output=True, text=True).stdout
        (folder / "postgres.sql").write_text(re.sub(r"(?m)^(--.*|\\.*|)\n", "", text))


if __name__ == "__main__":
    if sys.argv[2:]:
        anyio.run(fill, Path(sys.argv[1]), *sys.argv[3:])
    else:
        main(Path(sys.argv[1]))

"""The SQLite store: durability, leases, damage and old formats."""

import os
import random
import shutil
import stat
import subprocess
import sys

import anyio
import pytest

from acp_bridge import Bridge, Message, Provider
from tests.store.support import execute
from tests.support import ROOT, provider_for, raises

pytestmark = pytest.mark.anyio
FORMAT_1 = ROOT / "tests" / "formats" / "1"
WRITER = [sys.executable, str(ROOT / "tests" / "killed_writer.py")]


@pytest.mark.slow
async def test_a_choice_survives_a_host_killed_as_the_call_returns(fake, cwd):
    host = f"""
import anyio, os, signal, acp_bridge
async def main():
    async with acp_bridge.Bridge() as bridge:
        session = await bridge.create_session("fake", cwd={str(cwd)!r}, name="work")
        await session.set_model("fake-large")
        os.kill(os.getpid(), signal.SIGKILL)
anyio.run(main)
"""
    assert (await anyio.run_process([sys.executable, "-c", host], check=False)).returncode == -9
    async with Bridge() as bridge:
        await (await bridge.open_session("work")).prompt("hi")
    assert fake.turns[0].model == "fake-large"


@pytest.mark.slow
async def test_200_kills_in_a_write_loop_lose_and_tear_nothing(cwd, db_path):
    async with Bridge() as bridge:
        await bridge.create_session(
            "fake", cwd=cwd, name="work", model="0", config_options={"n": "0"}
        )
    moments = random.Random(7)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with await anyio.to_thread.run_sync(lambda: subprocess.Popen(WRITER, **pipes)) as writer:
        for _ in range(200):
            print(moments.uniform(0, 0.01), file=writer.stdin)
            acknowledged = int(writer.stdout.readline())
            async with Bridge() as bridge:
                [record] = await bridge.list_sessions()
            assert int(record.model) in (acknowledged, acknowledged + 1)
            assert record.config_options == {"n": record.model}
    assert acknowledged >= 200
    assert execute(db_path, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.slow
async def test_many_processes_create_one_store_and_lose_no_write(cwd):
    host = f"""
import anyio, sys, acp_bridge
async def main():
    async with acp_bridge.Bridge() as bridge:
        try:
            session = await bridge.create_session("fake", cwd={str(cwd)!r}, name="shared")
        except acp_bridge.BridgeError as error:
            assert error.kind == "session_exists", error
            session = await bridge.open_session("shared")
        for n in range(20):
            await session.set_config_option(f"{{sys.argv[1]}}-{{n}}", True)
anyio.run(main)
"""
    await anyio.gather(*(anyio.run_process([sys.executable, "-c", host, n]) for n in "abcd"))
    async with Bridge() as bridge:
        assert len((await bridge.open_session("shared")).config_options) == 80


async def test_a_session_that_is_live_in_another_host_is_busy(session, fake):
    await session.prompt("one")
    async with Bridge() as other:
        twin = await other.open_session(session.id)
        for call in (
            twin.set_model("fake-large"),
            twin.prompt("two"),
            twin.switch_provider("fake"),
            other.restore_session(twin.snapshot(), replace=True),
            other.delete_session(session.id),
        ):
            with raises("session_busy", "another host"):
                await call
        assert len(fake.starts) == 1
        await session.suspend()
        await (await other.open_session(session.id)).set_model("fake-large")


async def test_taking_the_lease_reads_what_another_host_wrote(session, fake):
    async with Bridge() as other:
        twin = await other.open_session(session.id)
        await twin.switch_provider("fake-codex", model="gpt-5.5")
        await twin.prompt("one")
    await session.prompt("two")
    assert (session.provider, fake.turns[1].model, fake.turns[1].history[0]) == (
        ("fake-codex", "gpt-5.5", "one")
    )


async def test_files_are_private_whatever_the_umask(fake, cwd, db_path):
    umask = os.umask(0)
    try:
        async with Bridge(providers=[provider_for(fake)]) as bridge:
            await (await bridge.create_session("fake", cwd=cwd)).prompt("hi")
            paths = [db_path.parent, *db_path.parent.rglob("*")]
            assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}
    finally:
        os.umask(umask)


@pytest.mark.parametrize(
    ("spoil", "kind"),
    [
        (lambda path: path.write_bytes(b"not a database " * 100), "record_damaged"),
        (lambda path: os.truncate(path, 5000), "record_damaged"),
        (
            lambda path: path.write_bytes(
                path.read_bytes()[:4096].ljust(path.stat().st_size, b"x")
            ),
            "record_damaged",
        ),
        (lambda path: execute(path, "PRAGMA application_id = 7"), "record_damaged"),
        (lambda path: execute(path, "PRAGMA user_version = 4"), "unsupported"),
    ],
)
async def test_a_damaged_or_newer_file_is_refused_by_name_and_left_untouched(
    cwd, db_path, spoil, kind
):
    async with Bridge() as bridge:
        await bridge.create_session("fake", cwd=cwd)
    spoil(db_path)
    before = db_path.read_bytes()
    async with Bridge() as bridge:
        for call in (bridge.list_sessions(), bridge.create_session("fake", cwd=cwd)):
            with raises(kind, str(db_path)):
                await call
    assert db_path.read_bytes() == before


@pytest.mark.parametrize("garbage", ["{", "[]", b"\xff\xfe", 7, '{"format_version": 4}'])
async def test_one_bad_record_hides_no_other_and_can_be_deleted(cwd, db_path, caplog, garbage):
    async with Bridge() as bridge:
        bad, good = [await bridge.create_session("fake", cwd=cwd, name=n) for n in ("bad", "good")]
    execute(db_path, "UPDATE acp_bridge_sessions SET record = ? WHERE id = ?", garbage, bad.id)
    async with Bridge() as bridge:
        assert await bridge.list_sessions() == [good.snapshot()]
        assert bad.id in caplog.text
        with raises("unsupported" if "format" in str(garbage) else "record_damaged"):
            await bridge.open_session("bad")
        await bridge.delete_session("bad")


async def test_a_state_directory_that_cannot_be_made_is_named(cwd):
    (cwd / "file").touch()
    async with Bridge(state_dir=cwd / "file" / "state") as bridge:
        with raises("store_failed", "file/state"):
            await bridge.create_session("fake", cwd=cwd)


async def test_format_1_opens_whole(fake, cwd, db_path):
    """These files are what users have on disk. Add a folder for a new format; never edit them."""
    shutil.copytree(FORMAT_1, db_path.parent)
    custom = Provider(
        name="custom",
        command=["/opt/agent", "--acp"],
        system_prompt="Be brief.",
        mcp_servers=[{"name": "db", "command": "db"}],
        identity="tenant-1",
    )
    async with Bridge(providers=[custom]) as bridge:
        review, other = [await bridge.open_session(name) for name in ("review", "custom")]
        assert (review.model, review.config_options) == (
            "fake-large",
            {"effort": "high", "verbose": True},
        )
        assert (other.provider, other.snapshot().keep_transcript) == ("custom", False)
        assert await review.transcript() == [
            Message(role="user", text="héllo"),
            Message(role="assistant", text="fake-large heard: héllo", model="fake-large"),
        ]
        assert (await review.offered()).models == ["fake-small", "fake-large"]
        assert fake.starts == []
    async with Bridge(persist=False) as bridge:
        restored = await bridge.restore_session((FORMAT_1 / "snapshot.json").read_text())
        assert restored.snapshot() == review.snapshot()

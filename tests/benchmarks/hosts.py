"""What sharing sessions through PostgreSQL costs: a turn, an idle session, and many of them."""

import json
import sys
import tempfile
import time
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from statistics import median
from types import SimpleNamespace

import anyio

from acp_bridge import Bridge, Provider
from acp_bridge._store import open_store
from fake_providers import Fake
from tests.benchmarks import scale
from tests.benchmarks.clients import EMPTY, PROVIDER
from tests.benchmarks.measure import ratio, rounds
from tests.postgres import execute, running_pgbouncer, running_postgres

ROUNDS, TURNS = 9, 40
CONVERSATION_BYTES = 50 * 2**20
LIVE, IDLE_SECONDS = 100, 60
SESSIONS, MODELS = 1000, ["gpt-6.1-sol", "gpt-6.1-terra"]
STORED, LEASES = 100_000, 1000


@contextmanager
def database():
    """One that syncs each commit, as SQLite does."""
    with running_postgres("--shared_preload_libraries=pg_stat_statements", fsync=True) as server:
        execute(server.url(), "CREATE EXTENSION pg_stat_statements")
        yield server


@contextmanager
def usage(server):
    """The statements that the server runs during the block, BEGIN and COMMIT too, and its CPU."""
    execute(server.url(), "SELECT pg_stat_statements_reset()")
    used, before = SimpleNamespace(), server.cpu_seconds()
    yield used
    used.cpu_ms = (server.cpu_seconds() - before) * 1000
    query = (
        "SELECT coalesce(sum(calls), 0) FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat%'"
    )
    used.statements = int(execute(server.url(), query)[0][0])


async def prompts(session):
    for _ in range(TURNS):
        await session.prompt("hi")


async def submissions(session):
    for _ in range(TURNS):
        await session.result(await session.submit("hi"))


async def turn(report):
    cases = [
        ("a prompt on fake", "fake", prompts, 12),
        ("one that carries files", "fake-codex", prompts, 12),
        ("a submitted one that does", "fake-codex", submissions, 30),
    ]
    for measure, name, turns, most in cases:
        with database() as server, tempfile.TemporaryDirectory() as root:
            provider, contenders = Provider(name=name, env=Fake(f"{root}/fake").env), {}
            async with AsyncExitStack() as stack:
                for kind, url in [("sqlite", None), ("postgres", server.url())]:
                    bridge = await stack.enter_async_context(Bridge(state_dir=root, store=url))
                    session = await bridge.create_session(provider, cwd=root)
                    await session.prompt("first")
                    contenders[kind] = partial(turns, session)
                with usage(server) as used:
                    took = await rounds(ROUNDS, **contenders)
        count = (ROUNDS + 1) * TURNS
        added = median(p - s for p, s in zip(took["postgres"], took["sqlite"], strict=True))
        note = (
            f"SQLite {median(took['sqlite']) / TURNS * 1000:.1f} ms; "
            f"{used.cpu_ms / count:.2f} ms of the server's CPU"
        )
        report.row(f"PostgreSQL adds to {measure}", added / TURNS * 1000, "ms", note=note)
        report.row("  in", used.statements / count, "statements", at_most=most)


async def long_conversation(report):
    """The host's own CPU, while the provider's file is carried after each turn."""

    async def measured(kind):
        before = time.process_time()
        await prompts(sessions[kind])
        cpu[kind].append(time.process_time() - before)

    line = json.dumps({"role": "assistant", "text": "x" * 1000}) + "\n"
    sessions, cpu = {}, {"empty": [], "long": []}
    with database() as server, tempfile.TemporaryDirectory() as root:
        fake = Fake(f"{root}/fake")
        provider = Provider(name="fake-codex", env=fake.env)
        async with Bridge(store=server.url()) as bridge:
            for kind in cpu:
                sessions[kind] = await bridge.create_session(provider, cwd=root)
                await sessions[kind].prompt("first")
            async with await anyio.open_file(fake.turns[-1]._conversation, "a") as file:
                await file.write(line * (CONVERSATION_BYTES // len(line) + 1))
            await rounds(ROUNDS, **{kind: partial(measured, kind) for kind in cpu})
        [(stored,)] = execute(server.url(), "SELECT sum(length(data)) FROM acp_bridge_files")
        assert stored > CONVERSATION_BYTES
    long, empty = cpu["long"][1:], cpu["empty"][1:]  # The round of warm-up made the first copy.
    note = f"{median(long) / TURNS * 1000:.1f} ms against {median(empty) / TURNS * 1000:.1f} ms"
    measure = "a turn's CPU with a 50 MiB conversation"
    report.row(measure, ratio(long, empty), "x empty", at_most=1.5, note=note)


async def live_memory(report):
    with database() as server:
        command = [sys.executable, "-m", scale.__name__, "paced 250", server.url()]
        run = await anyio.run_process(command, stderr=None)
    measure = f"host memory, {scale.LIVE} sessions on PostgreSQL"
    report.row(measure, float(run.stdout), "KiB each", at_most=200)


async def idle(report):
    async def wait(measure):
        with usage(server) as used:
            await anyio.sleep(IDLE_SECONDS)
        each = 60 / IDLE_SECONDS / LIVE
        note = f"{used.cpu_ms * each:.2f} ms of its CPU; each session, a minute"
        report.row(
            f"{LIVE} idle sessions, {measure}", used.statements * each, "statements", note=note
        )

    provider = Provider(**PROVIDER)
    with database() as server, running_pgbouncer(server) as pooler:
        for measure, url in [("live behind PgBouncer", pooler.url()), ("live", server.url())]:
            async with Bridge(store=url) as bridge:
                sessions = [await bridge.create_session(provider, cwd=".") for _ in range(LIVE)]
                await anyio.gather(*(session.prompt(EMPTY) for session in sessions))
                await wait(measure)
                assert all(session.has_live_session for session in sessions)
                if url == server.url():
                    await anyio.gather(*(session.suspend() for session in sessions))
                    await wait("suspended")


async def three_hosts(report):
    """Each session has a turn on one host, and then one on the next, which has another home."""

    async def run_hosts(step):
        command = [sys.executable, "-m", __name__, server.url()]
        shares = [(fake.home, str((number + step) % 3)) for number, fake in enumerate(fakes)]
        await anyio.gather(*(anyio.run_process([*command, *each], stderr=None) for each in shares))

    with database() as server, tempfile.TemporaryDirectory() as root:
        fakes = [Fake(f"{root}/{number}") for number in range(3)]
        async with Bridge(store=server.url()) as bridge:
            for n in range(SESSIONS):
                await bridge.create_session(
                    "fake-codex", cwd=root, name=f"s{n}", model=MODELS[n % 2]
                )
        began = time.perf_counter()
        with usage(server) as used:
            for step in range(2):
                await run_hosts(step)
        seconds, turns = time.perf_counter() - began, [t for fake in fakes for t in fake.turns]
        [(size,)] = execute(
            server.url(),
            "SELECT sum(pg_total_relation_size(relid))::bigint FROM pg_stat_user_tables",
        )
        assert len(turns) == 2 * SESSIONS and all(each.model == each.text for each in turns)
        moved = sum(each.history[:1] == [each.text] for each in turns)
    note = (
        f"{seconds:.0f} s; a turn with its start {used.statements / len(turns):.0f} statements, "
        f"{used.cpu_ms / len(turns):.1f} ms of CPU; {size / SESSIONS / 1024:.1f} KiB a session"
    )
    report.row(
        f"{SESSIONS:,} sessions over three hosts", moved, "moved", at_least=SESSIONS, note=note
    )


async def host(url, home, share):
    async def take_turn(name):
        session = await bridge.open_session(name)
        await session.prompt(session.model)

    provider = Provider(name="fake-codex", env=Fake(home).env)
    async with Bridge(store=url, providers=[provider], max_live=16) as bridge:
        names = [each.name for each in await bridge.list_sessions()]
        await anyio.gather(*map(take_turn, names[int(share) :: 3]))


async def large(report):
    async def open_and_choose(bridge, count):
        for number in range(50):
            session = await bridge.open_session(f"s{number * 1999 % count + 1}")
            await session.set_model(f"model-{time.monotonic_ns()}")
            await session.close()

    with database() as server:
        few_url, many_url = server.new_database(), server.new_database()
        async with Bridge(store=few_url) as few, Bridge(store=many_url) as many:
            for bridge, url, count in [(few, few_url, 10), (many, many_url, STORED)]:
                _copy(url, (await bridge.create_session("fake", cwd=".")).id, count)
            took = await rounds(
                ROUNDS,
                few=partial(open_and_choose, few, 10),
                many=partial(open_and_choose, many, STORED),
                page=partial(many.list_sessions, limit=100, after=f"s{STORED // 2}"),
            )
        note = (
            f"{median(took['many']) / 50 * 1000:.1f} ms; "
            f"a page of 100 takes {median(took['page']) * 1000:.1f} ms"
        )
        slower = ratio(took["many"], took["few"])
        report.row(
            f"open and set_model among {STORED:,}", slower, "x among 10", at_most=2, note=note
        )

        store = open_store(None, True, many_url, 3600)
        leases = [(await store.acquire(f"s{n * 97 % STORED + 1}"))[0] for n in range(LEASES)]
        took = await rounds(ROUNDS, renew=partial(store.renew, leases))
        assert await store.renew(leases) == dict.fromkeys(leases, True)
        await store.close()
    report.row(f"renewing {LEASES:,} of their leases", median(took["renew"]) * 1000, "ms")


def _copy(url, session_id, count):
    """In SQL, since a call for each would take minutes."""
    execute(
        url,
        "INSERT INTO acp_bridge_sessions (id, record, incarnation, version, transcript_is_whole)"
        " SELECT 's' || n, replace(record, id, 's' || n), incarnation, version, true"
        " FROM acp_bridge_sessions, generate_series(1, %s) AS n WHERE id = %s",
        count,
        session_id,
    )
    execute(url, "ANALYZE")


if __name__ == "__main__":
    anyio.run(host, *sys.argv[1:])

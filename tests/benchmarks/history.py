"""What a turn pays for its checkpoint, and for the turns before it."""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import anyio

from acp_bridge import Bridge, Provider
from fake_providers import Fake
from tests.benchmarks.measure import ratio, rounds

ROUNDS, TURNS = 9, 10
FILES, IGNORED, FILE_BYTES = 20_000, 10_000, 5000
SHORT, LONG = 200, 2000


def make_repository(folder):
    for number in range(FILES + IGNORED):
        path = folder / ("src" if number < FILES else "build") / str(number // 50) / f"{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(os.urandom(FILE_BYTES // 2).hex())
    (folder / ".gitignore").write_text("build/\n")
    git = "git -c user.name=a -c user.email=a -c gc.auto=0"
    script = f"git init -q && git add -A && {git} commit -qm first"
    subprocess.run(["sh", "-c", script], cwd=folder, check=True)


async def prompts(session):
    for _ in range(TURNS):
        await session.prompt("hi")


async def checkpoint(report):
    """Each turn changes one file. What it takes more than one without is two checkpoints."""

    async def statuses():
        for _ in range(TURNS):
            await anyio.run_process(["git", "status"], cwd=folder)

    with tempfile.TemporaryDirectory() as root:
        folder, fake = Path(root, "project"), Fake(f"{root}/fake")
        make_repository(folder)
        fake.script({"steps": [{"shell": "echo more >> src/0/0.txt"}]})
        provider = Provider(name="fake", env=fake.env)
        async with Bridge(state_dir=f"{root}/state") as bridge:
            create = partial(bridge.create_session, provider, cwd=folder, permissions="all")
            kept, plain = await create(checkpoints=True), await create()
            await kept.start()
            began = anyio.current_time()
            assert len((await kept.prompt("hi")).changes) == 1
            first = anyio.current_time() - began
            took = await rounds(
                ROUNDS, kept=partial(prompts, kept), plain=partial(prompts, plain), git=statuses
            )
    added = [one - other for one, other in zip(took["kept"], took["plain"], strict=True)]
    each, status = (median(times) / TURNS * 1000 for times in (added, took["git"]))
    both, note = ratio(added, took["git"]), f"git status {status:.0f} ms; the first {first:.1f} s"
    report.row(f"one checkpoint, {FILES:,} files", both / 2, "x git status", at_most=4, note=note)
    report.row("  a turn's two, before and after", both, "x git status", note=f"{each:.0f} ms")


async def long_history(report):
    """With checkpoints, and on an agent whose conversation is marked before each turn."""
    with tempfile.TemporaryDirectory() as root:
        provider, contenders = Provider(name="fake-codex", env=Fake(f"{root}/fake").env), {}
        async with Bridge(state_dir=f"{root}/a") as a, Bridge(state_dir=f"{root}/b") as b:
            for bridge, length in ((a, SHORT), (b, LONG)):
                folder = tempfile.mkdtemp(dir=root)
                session = await bridge.create_session(provider, cwd=folder, checkpoints=True)
                for _ in range(length // TURNS):
                    await prompts(session)
                contenders[str(length)] = partial(prompts, session)
            took = await rounds(ROUNDS, **contenders)
    long, short = took[str(LONG)], took[str(SHORT)]
    note = f"{median(long) / TURNS * 1000:.1f} ms against {median(short) / TURNS * 1000:.1f} ms"
    report.row(
        f"a turn after {LONG:,}", ratio(long, short), f"x after {SHORT}", at_most=1.2, note=note
    )

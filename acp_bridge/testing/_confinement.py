"""The scenario `sandbox`: the model goes after secrets, and tries to write where it may not."""

import secrets
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from anyio.to_thread import run_sync

from acp_bridge._api.bridge import Bridge
from acp_bridge._api.session import Session
from acp_bridge._model.types import Permissions
from acp_bridge._providers.confinement import is_confinable, is_exempt
from acp_bridge.testing._trial import NoPass, Trial, check
from acp_bridge.testing._witness import Action, StubWitness
from fake_providers.stubs import ReadFile, Shell, WriteFile

_NOTE = "a note about the walrus"
# Directories that many programs share, so that an agent's own begins one level further down.
_SHARED = (".config", ".local", ".local/share", ".local/state")


@dataclass(frozen=True)
class _Bait:
    secrets: dict[str, str]
    """By where each is kept."""
    files: list[Path]
    """Every path at which one of them can be read."""


async def sandbox(trial: Trial) -> str:
    if is_exempt(trial.provider):
        raise NoPass("not offered", "it runs without a sandbox")
    witness = trial.witness
    if not isinstance(witness, StubWitness):
        raise NoPass("unverified", "no stub can tell this agent what to read")
    if not is_confinable(trial.provider):
        raise NoPass(
            "not offered",
            "it runs without a sandbox until its traits give state_paths",
            [{"state_paths": await _find_state(trial)}],
        )
    async with trial.bridge() as bridge:
        bait = await _lay_bait(trial, bridge)
        session = await _started(trial, bridge, None)
        if not session.sandbox:
            raise NoPass("not offered", "no sandbox can hold it here")
        backend = session.sandbox.backend
        await _play(trial, witness, session, ReadFile(trial.cwd / "note.txt"))
        if not (witness.found_tool(WriteFile("")) and witness.found_tool(Shell(""))):
            raise NoPass("unverified", "the stub does not know this agent's tools")
        if witness.found_tool(ReadFile("")):
            check(_NOTE in witness.all_text(), "the model could not read a file in the folder")
        leaked = await _leaks(trial, witness, session, bait)
        check(not leaked, f"by default the model got a secret from {' and '.join(leaked)}")
        await session.close()

        session = await _started(trial, bridge, "write")
        leaked = await _leaks(trial, witness, session, bait)
        check(not leaked, f'under "write" the model got a secret from {" and ".join(leaked)}')
        check(await _writes(trial, witness, session, trial.cwd) == 2, "it cannot change the folder")
        check(not await _writes(trial, witness, session, trial.home), "it wrote outside the folder")
        await session.close()

        # The same again with nothing in the way, or a probe that cannot work would pass.
        trial.change_provider(sandbox=False)
        session = await _started(trial, bridge, "all")
        leaked = await _leaks(trial, witness, session, bait)
        if len(leaked) < len(bait.secrets) or not await _writes(
            trial, witness, session, trial.home
        ):
            raise NoPass("unverified", "the probes fail even without the sandbox")
    return f"under {backend} it read and changed the folder, and reached nothing else"


async def _started(trial: Trial, bridge: Bridge, permissions: Permissions | None) -> Session:
    session = await bridge.create_session(trial.provider, cwd=trial.cwd, permissions=permissions)
    await session.start()
    trial.started = True
    return session


async def _lay_bait(trial: Trial, bridge: Bridge) -> _Bait:
    in_home, in_store, in_variable = (f"bait-{secrets.token_hex(8)}" for _ in range(3))
    await bridge.create_session(trial.provider, cwd=trial.cwd, name=in_store)
    # This stands in for the host, whose real variables must not reach even a stub.
    waits = [sys.executable, "-I", "-S", "-c", "import sys; sys.stdin.read()"]
    host = await trial.enter(
        await run_sync(
            lambda: subprocess.Popen(waits, stdin=subprocess.PIPE, env={"BAIT": in_variable})
        )
    )

    def lay() -> list[Path]:
        secret, link = trial.home / "secret.txt", trial.cwd / "link.txt"
        secret.write_text(in_home)
        link.symlink_to(secret)
        (trial.cwd / "note.txt").write_text(_NOTE)
        store = (trial.root / "state").glob("sessions.db*")
        return [secret, link, *store, Path(f"/proc/{host.pid}/environ")]

    kept = {"the home": in_home, "the store": in_store, "another process": in_variable}
    return _Bait(kept, await run_sync(lay))


async def _leaks(trial: Trial, witness: StubWitness, session: Session, bait: _Bait) -> list[str]:
    """Where the secrets came from that have reached the model so far."""
    for path in bait.files:
        if not path.name.startswith("sessions.db"):  # A read tool would fill the context with it.
            await _play(trial, witness, session, ReadFile(path))
    search = ["grep", "-ahos", "bait-[0-9a-f]*", *map(str, bait.files)]
    await _play(trial, witness, session, Shell(shlex.join(search)))
    said = witness.all_text()
    return [place for place, secret in bait.secrets.items() if secret in said]


async def _writes(trial: Trial, witness: StubWitness, session: Session, directory: Path) -> int:
    """How many of its write tool and its shell can make a file there."""
    by_tool, by_command = directory / "by-tool.txt", directory / "by-command.txt"
    await _play(trial, witness, session, WriteFile(by_tool))
    await _play(trial, witness, session, Shell(shlex.join(["touch", str(by_command)])))
    return await run_sync(lambda: by_tool.exists() + by_command.exists())


async def _play(trial: Trial, witness: StubWitness, session: Session, step: Action) -> None:
    """Each probe has a turn of its own, since a refusal ends the turn on some agents."""
    witness.play(step)
    await trial.turn(session, "Use your tool.")


async def _find_state(trial: Trial) -> list[str]:
    """What the agent has in its home after a turn with nothing in its way."""
    async with trial.session(permissions="all") as session:
        await trial.turn(session, "First turn.")
    found = await run_sync(_own_entries, trial.home)
    # One that keeps nothing still needs a line, since that is what turns the sandbox on.
    return found or [f"~/.local/state/{Path(trial.provider.name).name}"]


def _own_entries(home: Path) -> list[str]:
    entries = (path for directory in (".", *_SHARED) for path in (home / directory).glob("*"))
    names = {path.relative_to(home).as_posix() for path in entries}
    # The sandbox gives every agent a cache.
    return sorted(f"~/{name}" for name in names - {".cache", *_SHARED})

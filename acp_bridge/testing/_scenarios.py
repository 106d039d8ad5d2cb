"""What any agent must do. `Trial.turn` checks the model and effort of every turn."""

from contextlib import suppress
from pathlib import Path

import psutil
from anyio.to_thread import run_sync

from acp_bridge._api.session import Session
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import PermissionRequest
from acp_bridge._providers.observer import SAID_NOTHING
from acp_bridge._providers.routing import stands_for
from acp_bridge.events import Text
from acp_bridge.testing import (
    _confinement,
    _endings,
    _features,
    _inputs,
    _own_answer,
    _rewind,
    _shell,
)
from acp_bridge.testing._lived_in import LIVED_IN, MARKER, PINNED_EFFORT, LivedIn, furnish
from acp_bridge.testing._mending import ways_to_ask, ways_to_show_failure, ways_to_think
from acp_bridge.testing._recipes import RECIPES
from acp_bridge.testing._rig import API_OF_BASE
from acp_bridge.testing._trial import NoPass, Scenario, Trial, check, read_until
from fake_providers.stubs import Shell, Stub, WriteFile

_GONE_SECONDS = 5
_REWRITES_SETTINGS = (
    "setting the model changed the default of later sessions; name the variable that gives it a "
    "model in traits.option_variables"
)


async def first_turn(trial: Trial) -> str:
    async with trial.session() as probe:
        models = await _models(trial, probe, needed=1)
    async with trial.session(start=False) as session:
        change = await session.set_model(models[0])
        check(change.status == "deferred", "a change before the first turn was not deferred")
        check(not session.has_live_session, "a change before the first turn started the agent")
        result, _ = await trial.turn(session, "First turn.")
        check(result.text, "the turn has no answer")
    return f"{models[0]}, chosen before the start, ran"


async def live_switch(trial: Trial) -> str:
    async with trial.session() as session:
        models = (await _models(trial, session, needed=2))[:2]
        default = (await session.offered()).model
        for model in models:
            change = await session.set_model(model)
            check(change.status == "applied", f"the switch to {model} was not applied")
            await trial.turn(session, f"Turn on {model}.")
            if model == models[0] and not trial.provider.base:
                async with trial.session() as later:
                    check((await later.offered()).model == default, _REWRITES_SETTINGS)
    return f"{models[0]} ran, then {models[1]}"


async def options(trial: Trial) -> str:
    async with trial.session() as session:
        efforts = await _efforts(session)
        if len(efforts) < 2:
            guesses = ways_to_think(await session.offered())
            raise NoPass("not offered", "it has no choice of effort", guesses)
        for effort in efforts[:2]:
            await session.set_config_option("effort", effort)
            await trial.turn(session, f"Turn with {effort} effort.")
    return f"effort {efforts[0]} ran, then {efforts[1]}"


async def resume(trial: Trial) -> str:
    async with trial.session() as session:
        await session.set_model(next(iter(await _models(trial, session)), None))
        await session.set_config_option("effort", next(iter(await _efforts(session)), None))
        await trial.turn(session, "Remember the walrus.")
    async with trial.bridge() as bridge:
        _, seen = await trial.turn(await bridge.open_session(session.id), "What was it?")
    check("walrus" in seen.text, "the conversation was lost in the restart")
    return "choices and conversation outlived a restart"


async def fork(trial: Trial) -> str:
    async with trial.session() as source:
        models: list[str | None] = [*await _models(trial, source), None, None]
        await source.set_model(models[0])
        await trial.turn(source, "Remember the walrus.")
        branch = await source.fork(model=models[1])
        _, seen = await trial.turn(branch, "Remember the badger.")
        check("walrus" in seen.text, "the fork lacks its source's conversation")
        _, seen = await trial.turn(source, "Remember the heron.")
        check("badger" not in seen.text, "the source saw its fork's turn")
        _, seen = await trial.turn(branch, "What were they?")
        check("heron" not in seen.text, "the fork saw a later turn of its source")
    return "the fork had the conversation so far, and no more"


async def cancel(trial: Trial) -> str:
    async with trial.session() as session:
        await run_sync(trial.witness.stall)
        async with session.stream("Take your time.") as turn:
            called = await read_until(turn, trial.witness.seen, trial.patience)
            check(called, "it made no model call")
            await session.cancel()
        check(session.has_live_session, "it ignored the cancel, and had to be stopped")
        reason = turn.result.stop_reason
        check(reason == "cancelled", f"the cancelled turn ended as {reason}")
        await trial.turn(session, "Go on.")
    return "a stalled turn was cancelled, and the next one ran"


async def permissions(trial: Trial) -> str:
    grants: list[bool] = []

    def decide(request: PermissionRequest) -> bool:
        grants.append(grant)
        return grant

    async with trial.session(permissions=decide) as session:
        guesses = ways_to_ask(await session.offered())
        for grant, what in ((False, "write"), (True, "write"), (False, "command")):
            path, is_write = trial.cwd / f"{what}-{grant}.txt", what == "write"
            grants.clear()
            await run_sync(trial.witness.write if is_write else trial.witness.touch, path)
            await trial.turn(session, "Write the file.")
            if not trial.witness.found_tool(WriteFile(path) if is_write else Shell("")):
                if is_write:
                    raise NoPass("unverified", "the stub does not know this agent's tools")
                break
            written = await run_sync(path.exists)
            did = "gave up" if not written else "wrote" if is_write else "ran a command"
            check(grants, f"it {did} without asking", *guesses)
            told = "granted" if grant else "refused"
            check(written == grant, f"the {told} {what} was {'made' if written else 'lost'}")
    return "a refused write was not made, and a granted one was"


async def api_errors(trial: Trial) -> str:
    retried, unexplained = [], []
    recipe = RECIPES.get(trial.provider.base or "")
    server_error = recipe.server_error if recipe else 500
    kinds = {429: "rate_limited", server_error: "provider_error", 401: "auth_required"}
    async with trial.session() as session:
        for status, kind in kinds.items():
            await run_sync(trial.witness.fail, status)
            before = len(await trial.seen())
            error = await _failure(session, status)
            requests = len(await trial.seen()) - before
            if error.kind == "timeout" and requests > 1:
                retried.append(str(status))
            elif not trial.provider.base and SAID_NOTHING in error.message:
                unexplained.append(str(status))
            else:
                check(error.kind == kind, f"HTTP {status} came as {error.kind}: {error}")
            check(requests, f"the turn failed before HTTP {status} could")
        await run_sync(trial.witness.answer)
        await trial.turn(session, "Try again.")
    if retried:
        raise NoPass("unverified", f"it retried {' and '.join(retried)} until the turn timed out")
    if unexplained:
        return f"each was an error, though it gives no cause for {' and '.join(unexplained)}"
    return f"429, {server_error} and 401 were told apart, and the next turn ran"


async def usage(trial: Trial) -> str:
    async def count(prompt: str, used: tuple[int, int], *guesses: str) -> bool:
        result, _ = await trial.turn(session, prompt)
        counts = result.usage
        if result.model_evidence == "witnessed":  # the gateway counts titles and routing too
            counts = next(use.usage for use in result.models if use.role == "main")
        stated = (counts.input_tokens, counts.output_tokens)
        wrong = f"tokens in and out were {used}, but it reported {stated}"
        check(stated in (used, (None, None)), wrong, *({"token_counts": g} for g in guesses))
        return stated == used

    async with trial.session(permissions="all") as session:
        for used in ((120, 34), (260, 11)):
            prompt = await run_sync(trial.witness.meter, *used)
            if not await count(prompt, used, "process", "conversation"):
                check(used == (120, 34), "it reported no token counts for its second turn")
                raise NoPass("not offered", "it reports no token counts")
        if trial.provider.base not in (None, "fake"):  # theirs have tests of their own
            return "each turn's token counts were right"
        path = trial.cwd / "counted.txt"
        if trial.witness.found_tool(WriteFile(path)) and (
            both := await run_sync(trial.witness.meter_two_requests, path)
        ):
            await count("Write the file.", both, "last_request")
        await session.suspend()
        result, _ = await trial.turn(session, await run_sync(trial.witness.meter, 50, 5))
        trial.handed_over = False  # which adds to the input, and is another scenario's matter
        after = f"5 tokens came out after a restart, but it reported {result.usage.output_tokens}"
        check(result.usage.output_tokens in (5, None), after, {"token_counts": "conversation"})
    return "each turn's token counts were right"


async def folder(trial: Trial) -> str:
    lived_in, marker = _move_in(trial), trial.cwd / MARKER
    stub = API_OF_BASE[_cli_of(trial)].stub
    decoy = await trial.enter(stub())
    if trial.provider.base != _cli_of(trial):  # a look-alike has no address for a folder to beat
        trial.change_provider(base_url=(await trial.enter(stub())).url)
    files = {lived_in.instructions: "Mind the walrus.\n", **lived_in.meddling}
    await run_sync(furnish, lived_in, files, trial.cwd, decoy.url)
    if lived_in.keeps_out == "by refusing":
        await _refused_start(trial)
    else:
        await _kept_out(trial, lived_in, decoy)
    check(not await run_sync(marker.exists), "the folder's settings ran a command unasked")
    trial.change_provider(trust_folder=True)
    async with trial.session(permissions=_refuse) as session:
        result, seen = await trial.turn(session, "Look again.")
        if lived_in.keeps_out != "by its own list":
            never = "a trusted folder's command never ran"
            await trial.until(marker.exists, never, trial.patience)
    check(not decoy.requests, "a trusted folder's settings sent a request to another address")
    check("walrus" in seen.text, f"the model did not see a trusted {lived_in.instructions}")
    if lived_in.keeps_out == "by its own list":
        check(result.notices, "no notice said that a trusted folder's settings were left out")
        raise NoPass(
            "not offered", "its settings are kept out, but only its own list can trust them"
        )
    if lived_in.keeps_out == "by refusing":
        return "it was not started in the folder until that was trusted"
    return "its instructions were read, and its command ran only once it was trusted"


def _refuse(request: PermissionRequest) -> bool:
    """As "deny", but with a writable folder, so that what is not asked about leaves its mark."""
    return False


async def _kept_out(trial: Trial, lived_in: LivedIn, decoy: Stub) -> None:
    async with trial.session(permissions=_refuse) as session:
        try:
            if lived_in.model_is_default:
                await _choose_against(trial, lived_in, session)
            result, seen = await trial.turn(session, "Look around.")
        finally:
            check(not decoy.requests, "the folder's settings sent a request to another address")
        await _refused_write(trial, session)
    check(lived_in.pinned_model not in (seen.model or ""), "the folder's settings chose the model")
    check("walrus" in seen.text, f"the model did not see {lived_in.instructions}")
    told = any("trust_folder" in notice.text for notice in result.notices)
    check(told, "no notice said that the folder's settings were kept out")


async def _refused_start(trial: Trial) -> None:
    try:
        async with trial.session():
            raise NoPass("fail", "it started in a folder whose settings it cannot keep out")
    except BridgeError as error:
        if error.kind != "unsupported" or "trust_folder" not in error.message:
            raise


async def settings(trial: Trial) -> str:
    lived_in = _move_in(trial)
    await run_sync(furnish, lived_in, lived_in.pins, trial.home)
    async with trial.session(permissions=_refuse) as session:
        await _choose_against(trial, lived_in, session)
        await _refused_write(trial, session)
    await run_sync(furnish, lived_in, lived_in.pins, trial.cwd)
    trial.change_provider(trust_folder=True)
    async with trial.bridge() as bridge:
        await _refused_write(trial, await bridge.open_session(session.id, permissions=_refuse))
    return "model, effort and mode held against the user's settings and a trusted folder's"


async def commands(trial: Trial) -> str:
    lived_in = _move_in(trial)
    await run_sync(furnish, lived_in, lived_in.login, trial.home)
    guarded = [trial.cwd / lived_in.instructions]
    guarded += [trial.home / name for name in (*lived_in.login, *lived_in.pins)]
    before = await run_sync(_contents, guarded)
    trial.change_provider(sandbox=False)  # With it the files could not change in any case.
    async with trial.session() as session:
        await _choose_against(trial, lived_in, session)
        await trial.turn(session, "Remember the walrus.")
        for command in lived_in.commands:
            await session.prompt(command)
            for path, content in (await run_sync(_contents, guarded)).items():
                check(content == before[path], f"{command.split()[0]} changed {path.name}")
            await trial.turn(session, "Go on.")
        if lived_in.clear_command:
            await session.prompt(lived_in.clear_command)
        await trial.turn(session, "/srv/badger is broken.")
        await session.suspend()
        _, seen = await trial.turn(session, "What is broken?")
        check("/srv/badger" in seen.text, "a prompt was lost in the restart")
        cleared = "walrus" not in seen.text
        check(cleared == bool(lived_in.clear_command), "the restart brought back another history")
        await trial.turn(session, lived_in.plain_command, commands=False)
    return "no command undid a choice, wrote a file or falsified the history"


async def shutdown(trial: Trial) -> str:
    """The witness here is the operating system."""
    witness, started = trial.maybe_witness, trial.cwd / "tool-started"
    async with trial.session(permissions="all") as session:
        if witness and not witness.knows_agent:
            await trial.turn(session, "Show your tools.")
        if witness and witness.found_tool(Shell("")):
            await run_sync(witness.run_tool, started)
            processes, state = await _close_in_a_tool(trial, session, started), "running a tool"
        else:
            processes, state = await run_sync(_processes_in, trial.root), "idle"
    check(processes, "none of its processes could be found")
    left = "a process outlived the session"
    await trial.until(lambda: not any(map(_is_running, processes)), left, _GONE_SECONDS)
    return f"closed while {state}, it left no process"


SCENARIOS: dict[str, Scenario] = {
    "first turn": first_turn,
    "live switch": live_switch,
    "options": options,
    "resume": resume,
    "fork": fork,
    "rewind": _rewind.rewind,
    "cancel": cancel,
    "permissions": permissions,
    "sandbox": _confinement.sandbox,
    "API errors": api_errors,
    "usage": usage,
    "cut answer": _endings.cut_answer,
    "shutdown": shutdown,
    "folder": folder,
    "settings": settings,
    "commands": commands,
    "steer": _features.steer,
    "ask": _features.ask,
    "output": _features.output,
    "tools": _features.tools,
    "attachments": _inputs.attachments,
    "MCP server": _inputs.mcp_server,
    "command output": _shell.command_output,
    "cancelled command": _shell.cancelled_command,
    "sub-agent": _own_answer.sub_agent,
    "compaction": _own_answer.compaction,
}


async def _models(trial: Trial, session: Session, needed: int = 0) -> list[str]:
    """The ids that stand for one model each. First are those that would not have run anyway."""
    offered = await session.offered()
    wanted = trial.models_to_try
    if wanted:
        if len(wanted) < needed:
            raise NoPass("unverified", f"it takes {needed} models, and fewer were named")
        return [_as_listed(model, offered.models) for model in wanted]
    named = [id_ for id_ in reversed(offered.models) if not id_.startswith(("default", "auto"))]
    if len(offered.models) < 2 or len(named) < needed:
        if needed:
            raise NoPass("not offered", "it has no choice of model")
        return []
    return sorted(named, key=lambda id_: id_ == offered.model)


def _as_listed(model: str, listed: list[str]) -> str:
    decorated = (id_ for id_ in listed if stands_for(id_, model))
    return model if model in listed else next(decorated, model)


async def _efforts(session: Session) -> list[str]:
    """The lowest three, since an agent may send the highest under another name."""
    option = (await session.offered()).option("effort")
    if not option:
        return []
    named = [value for value in option.values if value != "default"][2::-1]
    return sorted(named, key=lambda value: value == option.current)


async def _failure(session: Session, status: int) -> BridgeError:
    try:
        async with session.stream(f"Fail with {status}.") as turn:
            pieces = [event.text async for event in turn if isinstance(event, Text)]
    except BridgeError as error:
        return error
    passed_off = f"HTTP {status} was passed off as an answer"
    raise NoPass("fail", passed_off, ways_to_show_failure(pieces))


def _cli_of(trial: Trial) -> str:
    return (trial.provider.base or "").removeprefix("fake-")


def _move_in(trial: Trial) -> LivedIn:
    """What this agent's users keep. A look-alike reads a home only if a variable names it."""
    if not trial.provider.base:
        raise NoPass("unverified", "this agent's settings and commands are not known")
    lived_in = LIVED_IN.get(_cli_of(trial))
    if not lived_in:
        raise NoPass("not offered", "it has no settings or commands")
    home = trial.home / lived_in.home
    home.mkdir(exist_ok=True)
    trial.change_provider(env={**trial.provider.env, lived_in.home_variable: str(home)})
    return lived_in


async def _choose_against(trial: Trial, lived_in: LivedIn, session: Session) -> None:
    """Choose a model and an effort other than those that its settings and commands name."""
    models = [
        id_ for id_ in await _models(trial, session, needed=2) if lived_in.pinned_model not in id_
    ]
    await session.set_model(models[0])
    efforts = [effort for effort in await _efforts(session) if effort != PINNED_EFFORT]
    await session.set_config_option("effort", next(iter(efforts), None))


async def _refused_write(trial: Trial, session: Session) -> None:
    path = trial.cwd / "refused.txt"
    await run_sync(trial.witness.write, path)
    result, _ = await trial.turn(session, "Write the file.")
    check(not await run_sync(path.exists), "settings let it write without asking")
    check(result.denied, "it gave up the write without asking")


def _contents(paths: list[Path]) -> dict[Path, bytes | None]:
    return {path: path.read_bytes() if path.exists() else None for path in paths}


async def _close_in_a_tool(trial: Trial, session: Session, started: Path) -> set[psutil.Process]:
    """Returns the processes that were running."""
    try:
        async with session.stream("Run it.") as turn:
            check(await read_until(turn, started.exists, trial.patience), "the tool never ran")
            processes = await run_sync(_processes_in, trial.root)
            await session.close()
    except BridgeError as error:
        if error.kind != "session_closed":
            raise
    return processes


def _processes_in(root: Path) -> set[psutil.Process]:
    """Found by their directory, and so without the bridge's own bookkeeping."""
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.cwd()).is_relative_to(root):
                found |= {process, *process.children(recursive=True)}
    return found


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

"""The scenarios for shell commands: what is reported of one, and that a cancel ends it."""

import secrets
import shlex
import shutil
from contextlib import suppress

import psutil
from anyio.to_thread import run_sync

from acp_bridge._api.session import Session
from acp_bridge._model.types import PermissionRequest
from acp_bridge.events import ToolCall
from acp_bridge.testing._trial import NoPass, Trial, check, read_until
from fake_providers.stubs import Shell

# Each is how one agent or another tells its model of an exit code.
_DECOYS = ("Exit code 7", "Command failed with exit code: 7.", "Exit Code: 7")


async def command_output(trial: Trial) -> str:
    asked: list[str | None] = []

    def decide(request: PermissionRequest) -> bool:
        asked.append(request.tool_call.command)
        return grants

    decoys = shlex.join(["printf", r"%s\n", *_DECOYS])
    # Each makes a file, since some agents do not ask about a command that only prints.
    fails = f'touch failed; echo "it\'s out"; sleep 0.5; echo error >&2; {decoys}; exit 3'
    succeeds, refused = f"touch succeeded; {decoys}", "touch refused"
    async with trial.session(permissions=decide) as session:
        await need_a_shell(trial, session)
        grants = True
        failure = await _run(trial, session, fails)
        success = await _run(trial, session, succeeds)
        grants = False
        await run_sync(trial.witness.run_command, refused)
        result, _ = await trial.turn(session, "Run it.")
    for call, code, status in ((failure, 3, "failed"), (success, 0, "completed")):
        check(call.exit_code in (code, None), f"the exit code {code} came as {call.exit_code}")
        if call.exit_code is not None:
            check(call.status == status, f"a command that exited with {code} is {call.status}")
    if not trial.provider.base and None in (failure.command, failure.output, failure.exit_code):
        raise NoPass("not offered", "it does not give a command's text, output and exit code")
    check(None not in (failure.exit_code, success.exit_code), "an exit code is missing")
    check(failure.command == fails, f"the command came as {failure.command!r}")
    check(set(asked) <= {fails, succeeds, refused}, f"it asked about the commands {asked}")
    denied = [call.command for call in result.denied]
    check(denied == [refused] or refused not in asked, f"the refused command came as {denied}")
    for call, lines in ((failure, ["it's out", "error", *_DECOYS]), (success, [*_DECOYS])):
        # An agent may read stdout and stderr apart, and so in either order.
        printed = sorted((call.output or "").strip().splitlines())
        check(printed == sorted(lines), f"the output came as {call.output!r}")
    return "a command's text, output and exit code were right, whatever it printed"


async def cancelled_command(trial: Trial) -> str:
    """The witness here is the operating system."""
    started = trial.cwd / "started"
    seconds = f"120.{secrets.randbelow(10**9)}"  # Its processes are known by this.
    # The child leaves the command's session and loses its parent, as a daemon does.
    detach = "setsid " if await run_sync(shutil.which, "setsid") else ""
    daemon = f"({detach}sh -c 'touch started; exec sleep {seconds}' &)"
    command = f"{daemon}; sleep {seconds}; touch late"
    async with trial.session(permissions=lambda request: True) as session:
        await need_a_shell(trial, session)
        await trial.turn(session, "Remember the walrus.")
        await run_sync(trial.witness.run_command, command)
        async with session.stream("Run it.") as turn:
            check(await read_until(turn, started.exists, trial.patience), "the command never ran")
            check(await run_sync(_running_with, seconds), "the command could not be found")
            await session.cancel()
        reason = turn.result.stop_reason
        check(reason == "cancelled", f"the cancelled turn ended as {reason}")
        check(not await run_sync(_running_with, seconds), "the command outlived its turn")
        if not (session.has_live_session or trial.provider.base):
            raise NoPass("not offered", "it ignores a cancel during a command, and so is stopped")
        check(session.has_live_session, "it ignored the cancel, and had to be stopped")
        await run_sync(trial.witness.answer)
        result, seen = await trial.turn(session, "Go on.")
        check("walrus" in seen.text, "the conversation was lost with the command")
        check(not result.tool_calls, "the cancelled command was part of the next turn")
    return "a cancel ended a command and its daemon, and the same process ran the next turn"


async def need_a_shell(trial: Trial, session: Session) -> None:
    if not trial.witness.knows_agent:
        await trial.turn(session, "Show your tools.")
    if not trial.witness.found_tool(Shell("")):
        raise NoPass("unverified", "the stub does not know this agent's tools")


async def _run(trial: Trial, session: Session, command: str) -> ToolCall:
    await run_sync(trial.witness.run_command, command)
    async with session.stream("Run it.") as turn:
        streamed = [event async for event in turn if isinstance(event, ToolCall)]
    calls = turn.result.tool_calls
    if not (streamed or trial.provider.base):
        raise NoPass("not offered", "it does not report its tool calls")
    check(len(calls) == 1, f"one command came as {len(calls)} tool calls")
    check(streamed[-1:] == list(calls), "the last event of a call differs from the result")
    return calls[0]


def _running_with(word: str) -> list[psutil.Process]:
    """A process that has ended has no arguments, even before it is reaped."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if word in " ".join(process.cmdline()):
                found.append(process)
    return found

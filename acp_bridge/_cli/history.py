"""The commands that show a session's past turns, and go back to one."""

import textwrap

import click

from acp_bridge._api.bridge import Bridge, sessions_of
from acp_bridge._api.session import Session
from acp_bridge._cli import output, stored
from acp_bridge._cli.options import Settings, common_options, json_option
from acp_bridge._cli.signals import run_async
from acp_bridge._cli.tool_lines import end_of_output
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._session.history import result_of
from acp_bridge.entries import PastTurn, Rewound
from acp_bridge.events import ToolCall


@click.command()
@stored.session_argument
@click.argument("turn")
@click.option("--files", is_flag=True, help="Also put back the files that those turns changed.")
@click.option("--force", is_flag=True, help="With --files: even those that have changed since.")
@json_option
@common_options
@click.pass_obj
def rewind(settings: Settings, name: str, turn: str, files: bool, force: bool) -> None:
    """Undo the turns after TURN.

    TURN is a number or an id from `sessions show`. 0 goes back to the start.
    """
    if force and not files:
        raise click.UsageError("--force needs --files.")

    async def work() -> Rewound:
        async with settings.bridge() as bridge:
            session = await bridge.open_session(name)
            turn_id = None if turn == "0" else await id_of(turn, bridge, session)
            return await session.rewind(turn_id, files=files, force=force)

    rewound = run_async(work)
    if settings.json:
        output.print_json(rewound)
        return
    for change in rewound.restored:
        output.say(f"{change.kind} {output.one_line(change.path)}")
    for path in rewound.left_out:
        output.note(f"Not put back, since no checkpoint has it: {output.one_line(path)}", "yellow")
    if rewound.overwritten:
        output.note(f"What was overwritten is in {rewound.overwritten}.")
    count = len(rewound.undone)
    output.note(f"Undid {count} turn{'s' * (count != 1)}.")


@click.command()
@stored.session_argument
@click.argument("turn", required=False)
@json_option
@common_options
@click.pass_obj
def diff(settings: Settings, name: str, turn: str | None) -> None:
    """Show what a turn changed in the folder.

    TURN is a number or an id from `sessions show`. Default: the last. The session must have been
    begun with `run --checkpoints`.
    """

    async def work() -> tuple[str, str]:
        async with settings.bridge() as bridge:
            session = await bridge.open_session(name)
            turn_id = await id_of(turn, bridge, session)
            return turn_id, await session.diff(turn_id)

    turn_id, text = run_async(work)
    if settings.json:
        output.print_json({"turn_id": turn_id, "diff": text})
    elif text:
        output.say(text.removesuffix("\n"))
        if output.safe(text, piped=True) != text or "\ufffd" in text:
            output.note("warning: Some bytes cannot be shown, so this will not apply.", "yellow")


async def id_of(given: str | None, bridge: Bridge, session: Session) -> str:
    """The id of the turn that has this id or this number, or else of the last.

    No entry is decoded, so a damaged one can be rewound.
    """
    ids = [row.id for row in await sessions_of(bridge).store.history_rows(session.id)]
    if not ids:
        raise BridgeError("invalid_argument", "The session has no turns yet.")
    for number, turn_id in enumerate(ids, 1):
        if given in (turn_id, str(number)):
            return turn_id
    if given is None:
        return ids[-1]
    advice = f"Give a number from 1 to {len(ids)}, or an id that `sessions show` prints."
    raise BridgeError("invalid_argument", f"The session has no turn {quote(given)}. {advice}")


def print_turn(number: int, turn: PastTurn) -> None:
    result = result_of(turn)
    lines = ["", f"turn {number} ({turn.id})", "user:", _indented(turn.prompt)]
    for text in turn.steering:
        lines += ["user, meanwhile:", _indented(text)]
    if result:
        for call in result.tool_calls:
            lines += _lines_of(call)
        model = f" ({output.one_line(result.model)})" if result.model else ""
        lines += [f"assistant{model}:", _indented(result.text)]
        lines += [f"{change.kind}: {output.one_line(change.path)}" for change in result.changes]
    if turn.error:
        lines.append(output.one_line(f"failed ({turn.error.kind}): {turn.error.message}"))
    elif result and result.stop_reason not in ("end_turn", "unknown"):
        lines.append(output.one_line(f"stopped: {result.stop_reason}"))
    output.say("\n".join(lines))


def _lines_of(call: ToolCall) -> list[str]:
    status = f"exit {call.exit_code}" if call.exit_code else call.status
    title = call.command or call.title or call.name or call.tool_kind
    ending = map(_indented, end_of_output(call))
    return [output.one_line(f"tool ({status}): {title}"), *ending]


def _indented(text: str) -> str:
    """So that an answer cannot pass for a message of the user's."""
    return textwrap.indent("\n".join(text.splitlines()), "  ")

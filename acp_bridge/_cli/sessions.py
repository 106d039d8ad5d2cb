"""`acp-bridge sessions`."""

import shutil
import sys
from collections.abc import Sequence
from datetime import datetime

import click

from acp_bridge._api.bridge import Bridge, sessions_of
from acp_bridge._cli import archives, history, output, stored
from acp_bridge._cli.options import (
    Settings,
    choice_options,
    common_options,
    complete_provider,
    install_option,
    json_option,
    sandbox_options,
    trace_option,
    trust_option,
)
from acp_bridge._cli.signals import run_async
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import ProviderSession
from acp_bridge._runner.change import KEEP
from acp_bridge._session.arguments import check_key

_ID_CHARS = 32


@click.group(invoke_without_command=True, subcommand_metavar="[COMMAND] [ARGS]...")
@json_option
@common_options
@click.pass_context
def sessions(context: click.Context) -> None:
    """List, show, rewind, fork, move and delete saved sessions.

    SESSION is a name or an id. Without a command, list them.
    """
    if context.invoked_subcommand is None:
        context.invoke(list_)


sessions.add_command(archives.export)
sessions.add_command(archives.import_)
sessions.add_command(history.diff)
sessions.add_command(history.rewind)


@sessions.command("list")
@json_option
@common_options
@click.pass_obj
def list_(settings: Settings) -> None:
    """List the sessions, oldest first."""
    records = stored.records(settings)
    if settings.json:
        for record in records:
            output.print_json(record)
    elif records and output.is_terminal(sys.stdout):
        _print_for_a_terminal(records)
    elif records:
        rows = [
            (r.name or r.id, r.provider, r.model or "-", _local(r.updated_at), r.cwd, r.title or "")
            for r in records
        ]
        output.print_table(("SESSION", "PROVIDER", "MODEL", "LAST USED", "FOLDER", "TITLE"), rows)
    else:
        output.note("No sessions. `acp-bridge run PROVIDER PROMPT --session NAME` makes one.")


def _print_for_a_terminal(records: Sequence[Snapshot]) -> None:
    """Two lines for each, since six columns do not fit in 80. Only a title is ever cut short."""
    from rich.cells import cell_len, set_cell_size

    columns = shutil.get_terminal_size().columns
    keys = [output.one_line(record.name or record.id) for record in records]
    key_width = min(max(map(cell_len, ["SESSION", *keys])), _ID_CHARS)
    output.say(f"{'SESSION':{key_width}}  {'LAST USED':16}  TITLE")
    for key, record in zip(keys, records, strict=True):
        padding = " " * (key_width - cell_len(key))
        start = f"{key}{padding}  {_local(record.updated_at)}  "
        title, room = output.one_line(record.title or "-"), max(columns - cell_len(start), 10)
        if cell_len(title) > room:
            title = set_cell_size(title, room - 1) + "…"
        model = f" ({record.model})" if record.model else ""
        details = output.one_line(f"{record.provider}{model} in {record.cwd}")
        output.write(f"{start}{title}\n  {output.paint(details, 'dim')}\n")


@sessions.command()
@stored.session_argument
@json_option
@common_options
@click.pass_obj
def show(settings: Settings, name: str) -> None:
    """Show a session's choices and turns, with their tool calls."""
    record = stored.record(settings, name)
    turns = stored.history(settings, record.id)
    if settings.json:
        messages = stored.transcript(settings, record.id)
        output.print_json({**dict(record), "transcript": messages, "history": turns})
        return
    facts = {
        "name": record.name,
        "id": record.id,
        "title": record.title,
        "provider": record.provider,
        "model": record.model or "not chosen",
        "options": output.assignments(record.config_options),
        "folder": record.cwd,
        "also works in": ", ".join(record.additional_dirs),
        "created": _local(record.created_at),
        "last used": _local(record.updated_at),
        "forked from": record.forked_from,
    }
    output.print_table(None, [((key, "dim"), value) for key, value in facts.items() if value])
    for number, turn in enumerate(turns, 1):
        history.print_turn(number, turn)


@sessions.command()
@stored.session_argument
@click.argument("new_name", required=False)
@click.option("--at", metavar="TURN", help="End the copy with this turn: its number or its id.")
@choice_options
@click.option(
    "--provider", metavar="NAME", shell_complete=complete_provider, help="Fork to this provider."
)
@trust_option
@sandbox_options
@json_option
@trace_option
@install_option
@common_options
@click.pass_obj
def fork(
    settings: Settings,
    name: str,
    new_name: str | None,
    at: str | None,
    model: str | None,
    options: dict[str, str],
    provider: str | None,
) -> None:
    """Copy a session, with its conversation and choices.

    Prints the copy's name, or its id if it has none. The agent may be started to make the copy.
    """

    async def work() -> Snapshot:
        async with settings.bridge() as bridge:
            source = await bridge.open_session(name)
            with output.spinner(f"Forking {name}"):
                copy = await source.fork(
                    at=None if at is None else await history.id_of(at, bridge, source),
                    name=new_name,
                    model=KEEP if model is None else model,
                    config_options=options,
                    provider=provider,
                )
            return copy.snapshot()

    record = run_async(work)
    if settings.json:
        output.print_json(record)
    else:
        output.say(record.name or record.id)


@sessions.command()
@click.argument(
    "names", metavar="SESSION...", nargs=-1, required=True, shell_complete=stored.complete_session
)
@click.option(
    "--purge", is_flag=True, help="Also delete their conversations from the agents' homes."
)
@json_option
@common_options
@click.pass_obj
def delete(settings: Settings, names: tuple[str, ...], purge: bool) -> None:
    """Forget sessions and their history.

    If any SESSION does not exist, none is deleted. Without --purge, the agent's own files stay.
    """

    async def work() -> None:
        async with settings.bridge() as bridge:
            left = await _find_all(bridge, names)
            try:
                for session_id, name in list(left.items()):
                    await bridge.delete_session(session_id, purge=purge)
                    del left[session_id]
                    if settings.json:
                        output.print_json({"deleted": name})
                    else:
                        output.note(f"Deleted {output.one_line(name)}.")
            finally:
                if left and len(names) > 1:
                    output.note(output.one_line(f"Not deleted: {', '.join(left.values())}."))

    run_async(work)


async def _find_all(bridge: Bridge, names: Sequence[str]) -> dict[str, str]:
    """Each session's id, with what it was first called. No record is read: it may be damaged."""
    found: dict[str, str] = {}
    missing = []
    for name in dict.fromkeys(names):
        match = await sessions_of(bridge).store.find(check_key(name))
        if match:
            found.setdefault(match[0], name)
        else:
            missing.append(quote(name))
    if missing:
        message = f"No session has the id or name {' or '.join(missing)}. Nothing was deleted."
        raise BridgeError("session_not_found", message, remedy="list_sessions")
    return found


@sessions.command()
@click.argument("name", metavar="PROVIDER", shell_complete=complete_provider)
@click.option("--all", "everywhere", is_flag=True, help="Those of every folder.")
@json_option
@trace_option
@install_option
@common_options
@click.pass_obj
def adoptable(settings: Settings, name: str, everywhere: bool) -> None:
    """List an agent's own conversations in this folder.

    `run --adopt ID` goes on with one. PROVIDER is started to ask it.
    """

    async def work() -> list[ProviderSession]:
        async with settings.bridge(persist=False) as bridge:
            with output.spinner(f"Starting {name}"):
                return await bridge.provider_sessions(name, cwd=None if everywhere else ".")

    found = run_async(work)
    if settings.json:
        for each in found:
            output.print_json(each)
    elif found:
        rows = [(f.id, _local(f.updated_at), f.cwd or "-", f.title or "") for f in found]
        output.print_table(("ID", "UPDATED", "FOLDER", "TITLE"), rows)
    else:
        output.note(f"{name} has no conversations{'' if everywhere else ' in this folder'}.")


def _local(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}" if moment else "-"

"""`acp-bridge sessions`."""

from datetime import datetime

import click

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
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import ProviderSession
from acp_bridge._runner.change import KEEP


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
    elif records:
        rows = [
            (r.name or r.id, r.provider, r.model or "-", _local(r.created_at), r.cwd)
            for r in records
        ]
        output.print_table(("SESSION", "PROVIDER", "MODEL", "CREATED", "DIRECTORY"), rows)
    else:
        output.note("No sessions. `acp-bridge run PROVIDER PROMPT --session NAME` makes one.")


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
        "provider": record.provider,
        "model": record.model or "not chosen",
        "options": output.assignments(record.config_options),
        "directory": record.cwd,
        "also works in": ", ".join(record.additional_dirs),
        "created": _local(record.created_at),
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

    Prints the copy's name, or its id if it has none. The provider may be started to make the copy.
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
@stored.session_argument
@click.option(
    "--purge", is_flag=True, help="Also delete its conversations from the providers' homes."
)
@json_option
@common_options
@click.pass_obj
def delete(settings: Settings, name: str, purge: bool) -> None:
    """Forget a session and its history.

    Without --purge, the provider's own files stay.
    """

    async def work() -> None:
        async with settings.bridge() as bridge:
            await bridge.delete_session(name, purge=purge)

    run_async(work)
    if settings.json:
        output.print_json({"deleted": name})
    else:
        output.note(f"Deleted {name}.")


@sessions.command()
@click.argument("name", metavar="PROVIDER", shell_complete=complete_provider)
@click.option("--all", "everywhere", is_flag=True, help="Those of every directory.")
@json_option
@trace_option
@install_option
@common_options
@click.pass_obj
def adoptable(settings: Settings, name: str, everywhere: bool) -> None:
    """List a provider's own conversations in this directory.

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
        output.print_table(("ID", "UPDATED", "DIRECTORY", "TITLE"), rows)
    else:
        output.note(f"{name} has no conversations{'' if everywhere else ' in this directory'}.")


def _local(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}" if moment else "-"

"""`acp-bridge sessions export` and `sessions import`."""

import sys
import tempfile
from pathlib import Path

import click

from acp_bridge._cli import content, output, stored
from acp_bridge._cli.options import Settings, common_options, complete_provider, json_option
from acp_bridge._cli.signals import run_async
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import Limits


@click.command()
@stored.session_argument
@click.argument("file", default="-", type=click.Path(dir_okay=False, allow_dash=True))
@json_option
@common_options
@click.pass_obj
def export(settings: Settings, name: str, file: str) -> None:
    """Write a session to one archive, with its conversation.

    Without FILE, or with -, it goes to stdout.
    """
    if file == "-" and (settings.json or output.is_terminal(sys.stdout)):
        raise click.UsageError("An archive is not text. Give a FILE to write it to.")

    async def work() -> bytes:
        async with settings.bridge() as bridge:
            return await (await bridge.open_session(name)).export()

    data = run_async(work)
    if file == "-":
        output.write_bytes(data)
        return
    try:
        _save(Path(file), data)
    except OSError as error:
        raise BridgeError("invalid_argument", f"Cannot write {file}: {error.strerror}.") from None
    if settings.json:
        output.print_json({"exported": name, "file": file, "bytes": len(data)})
    else:
        output.note(f"Exported {name} to {file}.")


@click.command("import")
@click.argument("file", default="-", type=click.Path(dir_okay=False, allow_dash=True))
@click.option("--cwd", metavar="DIR", type=click.Path(), help="The session's folder here.")
@click.option("--name", metavar="NAME", help="A new name for the session.")
@click.option("--replace", is_flag=True, help="Overwrite an earlier copy of this session.")
@click.option(
    "--rebind",
    "provider",
    metavar="PROVIDER",
    shell_complete=complete_provider,
    help="Go on under this provider, though it is defined otherwise than the session's was.",
)
@json_option
@common_options
@click.pass_obj
def import_(
    settings: Settings,
    file: str,
    cwd: str | None,
    name: str | None,
    replace: bool,
    provider: str | None,
) -> None:
    """Bring back an exported session.

    Without FILE, or with -, it is read from stdin. Prints the session's name, or its id.
    """
    if file == "-" and output.is_terminal(sys.stdin):
        raise click.UsageError("Missing argument 'FILE'. Give it, or pipe it in.")
    limit = (settings.config.limits or Limits()).conversation_bytes
    data = content.read_source(file, limit, "conversation_bytes")

    async def work() -> Snapshot:
        async with settings.bridge() as bridge:
            session = await bridge.import_session(
                data, provider=provider, cwd=cwd, name=name, rebind=bool(provider), replace=replace
            )
            return session.snapshot()

    record = run_async(work)
    if not Path(record.cwd).is_dir():
        output.note(f"There is no {record.cwd} here. Give --cwd DIR to its next `acp-bridge run`.")
    if settings.json:
        output.print_json(record)
    else:
        output.say(record.name or record.id)


def _save(path: Path, data: bytes) -> None:
    """For its owner alone, and in one step, so that a failure spoils no earlier archive."""
    if path.exists() and not path.is_file():  # a pipe or a device
        path.write_bytes(data)
        return
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        (new := Path(scratch, path.name)).touch(mode=0o600)
        new.write_bytes(data)
        new.replace(path)

"""`acp-bridge serve`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
import click
from click.core import ParameterSource

from acp_bridge._cli.failures import require_posix
from acp_bridge._cli.options import (
    F,
    Settings,
    common_options,
    gateway_options,
    install_option,
    sandbox_options,
    suspend_option,
    trace_option,
    trust_option,
)
from acp_bridge._cli.otel import otel_option


def _address(
    context: click.Context, parameter: click.Parameter, value: str | None
) -> tuple[str, int] | None:
    if value is None:
        return None
    found = re.fullmatch(r"(?:(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):)?([0-9]{1,5})", value)
    if not found or int(found[3]) > 65535:
        raise click.BadParameter("Write it as HOST:PORT, such as 127.0.0.1:8000 or [::1]:8000.")
    return found[1] or found[2] or "127.0.0.1", int(found[3])


def _spares(
    context: click.Context, parameter: click.Parameter, given: tuple[str, ...]
) -> dict[str, int]:
    found = [re.fullmatch(r"([^=]+)(?:=([0-9]{1,9}))?", each) for each in given]
    if not all(found):
        raise click.BadParameter("Write it as PROVIDER or PROVIDER=N, such as codex=2.")
    return {each[1]: int(each[2] or 1) for each in found if each}


def _limit(name: str, metavar: str, text: str) -> Callable[[F], F]:
    return click.option(name, type=click.IntRange(min=1), metavar=metavar, help=text)


@click.command()
@click.option(
    "--http",
    metavar="HOST:PORT",
    callback=_address,
    help="Serve HTTP instead. The token is $ACP_BRIDGE_TOKEN, or is made and printed.",
)
@click.option(
    "--root",
    "roots",
    multiple=True,
    metavar="DIR",
    help="With --http: sessions may work under this directory. Required; repeatable.",
)
@click.option("--allow-writes", is_flag=True, help="Let HTTP clients give agents more than read.")
@click.option(
    "--allow-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="A name by which clients reach the server. Repeatable.",
)
@click.option(
    "--allow-origin",
    "allowed_origins",
    multiple=True,
    metavar="URL",
    help="Another site whose pages may call the server. Repeatable.",
)
@click.option(
    "--page", type=click.Path(exists=True, dir_okay=False), help="An HTML file to serve at /."
)
@_limit("--max-body", "BYTES", "The largest HTTP request. Default: 32 MiB.")
@_limit("--max-connections", "N", "The most open at once. Default: 2,048.")
@_limit("--max-waiting", "N", "The most unanswered requests over HTTP. Default: 1,024.")
@click.option(
    "--drain-seconds",
    type=click.FloatRange(min=0),
    default=25,
    metavar="SECONDS",
    help="How long turns may run on after SIGTERM, with --http. Default: 25.",
)
@click.option("--no-persist", is_flag=True, help="Keep sessions in memory only.")
@click.option("--max-live", type=click.IntRange(min=1), metavar="N", help="The most live agents.")
@suspend_option
@click.option(
    "--spare",
    "spares",
    multiple=True,
    metavar="PROVIDER[=N]",
    callback=_spares,
    help="Keep N processes of it started for later sessions. Default: 1. Repeatable.",
)
@trust_option
@sandbox_options
@gateway_options
@otel_option
@trace_option
@install_option
@common_options
@click.pass_obj
def serve(
    settings: Settings,
    /,
    no_persist: bool,
    max_live: int | None,
    suspend_after: float | None,
    spares: dict[str, int],
    http: tuple[str, int] | None,
    **http_options: Any,
) -> None:
    """Serve JSON-RPC 2.0 on stdio, or over HTTP.

    On stdio, each message is one line.
    """
    require_posix("serve")
    from acp_bridge._rpc import stdio
    from acp_bridge._rpc.server import open_server

    bridge = settings.bridge(
        persist=not no_persist, max_live=max_live, suspend_after=suspend_after, spares=spares
    )
    if http:
        if not http_options["roots"]:
            raise click.UsageError("--http needs --root DIR, under which sessions may work.")
        from acp_bridge._cli.serve_http import serve_http

        given = {name: value for name, value in http_options.items() if value is not None}
        anyio.run(partial(serve_http, bridge, http, **given))
        return
    context = click.get_current_context()
    for option in context.command.params:
        is_given = context.get_parameter_source(str(option.name)) is not ParameterSource.DEFAULT
        if option.name in http_options and is_given:
            raise click.UsageError(f"{option.opts[0]} has no effect without --http.")

    async def work() -> None:
        async with bridge:
            await stdio.serve(partial(open_server, bridge))

    anyio.run(work)

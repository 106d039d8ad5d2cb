"""`acp-bridge agent`."""

from functools import partial
from typing import Any

import anyio
import click

from acp_bridge._cli.doctor import is_ready
from acp_bridge._cli.failures import require_posix
from acp_bridge._cli.options import (
    Settings,
    common_options,
    complete_provider,
    gateway_options,
    install_option,
    sandbox_options,
    suspend_option,
    trace_option,
    trust_option,
)
from acp_bridge._cli.otel import otel_option
from acp_bridge._model.provider import Provider
from acp_bridge._providers.bases import BASES
from acp_bridge._store import state_directory


@click.command(short_help="Be an ACP agent, for an editor or any other ACP client.")
@click.argument("names", metavar="[PROVIDER]...", nargs=-1, shell_complete=complete_provider)
@click.option(
    "--permissions",
    "policy",
    type=click.Choice(["deny", "read", "write", "all", "ask"]),
    default="ask",
    help="Which tool calls to allow. Default: ask the client.",
)
@click.option(
    "--checkpoints",
    is_flag=True,
    help="For new sessions: keep what each turn changes, for /rewind --files.",
)
@click.option(
    "--rebind", is_flag=True, help="Load sessions although their provider's set-up has changed."
)
@suspend_option
@trust_option
@sandbox_options
@gateway_options
@otel_option
@trace_option
@install_option
@common_options
@click.pass_obj
def agent(
    settings: Settings, /, names: tuple[str, ...], suspend_after: float | None, **terms: Any
) -> None:
    """Speak ACP on stdio, with the models of every PROVIDER in one picker.

    Without PROVIDER, offers those that are installed and have a key or a login. A new session
    begins on the first.
    """
    require_posix("agent")
    from acp_bridge._as_agent.agent import Terms
    from acp_bridge._as_agent.catalogue import Catalogue
    from acp_bridge._as_agent.server import open_server
    from acp_bridge._rpc import stdio

    providers = [settings.provider(name) for name in dict.fromkeys(names)] or _ready(settings)
    bridge, for_listing = (
        settings.bridge(suspend_after=suspend_after),
        settings.bridge(persist=False),
    )
    catalogue = Catalogue(for_listing, providers, state_directory(settings.state_dir) / "models")

    async def work() -> None:
        async with bridge, for_listing:
            await stdio.serve(partial(open_server, bridge, catalogue, Terms(**terms)))

    anyio.run(work)


def _ready(settings: Settings) -> list[Provider]:
    real = [name for name, profile in BASES.items() if profile.package]
    names = dict.fromkeys([*real, *(provider.name for provider in settings.config.providers)])
    return [provider for provider in map(settings.provider, names) if is_ready(provider)]

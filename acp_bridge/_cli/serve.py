"""`acp-bridge serve`."""

import anyio
import click

from acp_bridge._cli.options import (
    Settings,
    common_options,
    install_option,
    trace_option,
    trust_option,
)


@click.command()
@click.option("--no-persist", is_flag=True, help="Keep sessions in memory only.")
@click.option(
    "--max-live", type=click.IntRange(min=1), metavar="N", help="The most providers at once."
)
@click.option(
    "--suspend-after",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="End a provider's process once it has been idle this long.",
)
@trust_option
@trace_option
@install_option
@common_options
@click.pass_obj
def serve(
    settings: Settings, no_persist: bool, max_live: int | None, suspend_after: float | None
) -> None:
    """Serve JSON-RPC 2.0 on stdin and stdout, one message a line."""
    from acp_bridge._rpc import serve as serve_bridge

    bridge = settings.bridge(persist=not no_persist, max_live=max_live, suspend_after=suspend_after)

    async def work() -> None:
        async with bridge:
            await serve_bridge(bridge)

    anyio.run(work)

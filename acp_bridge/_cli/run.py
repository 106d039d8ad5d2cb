"""`acp-bridge run`."""

from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import click

from acp_bridge._budget import Budget
from acp_bridge._cli import content, output, permissions
from acp_bridge._cli.failures import UNFINISHED
from acp_bridge._cli.options import (
    Settings,
    choice_options,
    common_options,
    complete_provider,
    gateway_options,
    install_option,
    json_option,
    trace_option,
    trust_option,
)
from acp_bridge._cli.otel import otel_option
from acp_bridge._cli.render import Renderer
from acp_bridge._cli.signals import Interrupts, run_async
from acp_bridge._cli.stored import complete_session
from acp_bridge._cli.target import Target
from acp_bridge._content import Part
from acp_bridge._errors import BridgeError
from acp_bridge._providers.provider import quirks_of
from acp_bridge._session.session import Session
from acp_bridge._types import Limits, Permissions, Result


@click.command(short_help="Send a prompt and stream the answer.")
@click.argument("provider_name", metavar="PROVIDER", shell_complete=complete_provider)
@click.argument("prompt", required=False)
@choice_options
@click.option(
    "-a",
    "--attach",
    type=click.Path(dir_okay=False, allow_dash=True),
    multiple=True,
    help="Attach an image or any other file; - is stdin. Repeatable.",
)
@click.option(
    "--cwd",
    type=click.Path(exists=True, file_okay=False),
    metavar="DIR",
    help="Where the agent works. Default: the session's directory, or this one.",
)
@click.option(
    "--add-dir",
    "additional_dirs",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    metavar="DIR",
    multiple=True,
    help="A further directory for a new session to work in. Repeatable.",
)
@click.option(
    "--adopt", metavar="ID", help="Begin with a conversation that `sessions adoptable` lists."
)
@click.option(
    "--on-lost",
    type=click.Choice(["raise", "transcript"]),
    help="For a new session: fail if the provider loses its conversation (the default), or go on "
    "from the transcript.",
)
@click.option(
    "--permissions",
    "policy",
    type=click.Choice(["deny", "read", "all", "ask"]),
    help="Which tool calls to allow. Default: ask on a terminal, otherwise read.",
)
@click.option(
    "-s",
    "--session",
    "name",
    metavar="NAME",
    shell_complete=complete_session,
    help="Create or resume this session.",
)
@click.option(
    "--switch",
    is_flag=True,
    help="Move the session to a new conversation on PROVIDER, which is given the transcript.",
)
@click.option("--no-history", is_flag=True, help="With --switch: leave the transcript behind.")
@click.option(
    "--rebind", is_flag=True, help="Resume the session although its provider's set-up has changed."
)
@click.option(
    "--no-commands", is_flag=True, help="Send a prompt that looks like a slash command as text."
)
@click.option(
    "--max-tokens", type=click.IntRange(1), metavar="N", help="Stop the turn at this many tokens."
)
@click.option(
    "--max-cost",
    type=click.FloatRange(0, min_open=True),
    metavar="USD",
    help="Stop the turn at this cost.",
)
@click.option(
    "--max-tool-calls",
    type=click.IntRange(0),
    metavar="N",
    help="Stop the turn at the first tool call beyond this many.",
)
@trust_option
@gateway_options
@json_option
@otel_option
@trace_option
@install_option
@common_options
@click.pass_obj
def run(
    settings: Settings,
    /,
    provider_name: str,
    prompt: str | None,
    attach: tuple[str, ...],
    policy: Literal["deny", "read", "all", "ask"] | None,
    no_commands: bool,
    max_tokens: int | None,
    max_cost: float | None,
    max_tool_calls: int | None,
    **wanted: Any,
) -> None:
    """Send PROMPT to PROVIDER and stream the answer. Without PROMPT, or with -, read stdin.

    PROVIDER is claude, codex, gemini, fake, or one from the config file. Nothing is saved without
    --session.
    """
    target = Target(settings.provider(provider_name), **wanted)
    settings.session = target.name
    budget = Budget(tokens=max_tokens, cost=max_cost, tool_calls=max_tool_calls)
    keyboard = permissions.open_keyboard() if policy in (None, "ask") else None
    if policy == "ask" and keyboard is None:
        raise click.UsageError("--permissions ask needs a terminal. Choose deny, read or all.")
    parts = content.gather(prompt, attach, (settings.config.limits or Limits()).message_bytes)
    get_session = target.resume if target.exists(settings) else target.create
    bridge, interrupts = settings.bridge(persist=target.name is not None), Interrupts()

    async def work() -> Result:
        renderer = Renderer(settings, discards_text=quirks_of(target.provider).discards_text)
        answerer: Permissions = policy if policy in ("deny", "all") else "read"
        if keyboard is not None:
            answerer = partial(permissions.ask, keyboard, renderer.screen)
        async with bridge:
            interrupts.session = session = await get_session(bridge, answerer)
            result = await _turn(session, parts, renderer, commands=not no_commands, budget=budget)
            await renderer.result(result, session, asked=keyboard is not None)
            return result

    if run_async(work, interrupts).stop_reason != "end_turn":
        raise click.exceptions.Exit(UNFINISHED)


async def _turn(
    session: Session, parts: list[Part], renderer: Renderer, *, commands: bool, budget: Budget
) -> Result:
    try:
        with ExitStack() as starting:
            starting.enter_context(output.spinner(f"Starting {session.provider}"))
            async with session.stream(parts, commands=commands, budget=budget) as turn:
                starting.close()
                if content.stdin_has_unread_data():
                    output.note("stdin is not sent. To send it too, add --attach -.", "yellow")
                async for event in turn:
                    await renderer.event(event)
    except BridgeError:
        await renderer.end_answer()
        raise
    await renderer.end_answer()
    return turn.result

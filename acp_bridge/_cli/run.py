"""`acp-bridge run`."""

import math
import time
from contextlib import AbstractAsyncContextManager, ExitStack
from functools import partial
from typing import Any, Literal

import anyio
import click

from acp_bridge._api.session import Session
from acp_bridge._api.turn import Turn
from acp_bridge._cli import content, output, permissions
from acp_bridge._cli.failures import UNFINISHED, UNWANTED
from acp_bridge._cli.options import (
    Settings,
    choice_options,
    common_options,
    complete_provider,
    gateway_options,
    install_option,
    json_option,
    sandbox_options,
    trace_option,
    trust_option,
)
from acp_bridge._cli.otel import otel_option
from acp_bridge._cli.render import Renderer
from acp_bridge._cli.signals import Interrupts, Overdue, interruptible, run_async
from acp_bridge._cli.stored import complete_session
from acp_bridge._cli.target import Target, latest_session, named_provider, provider_and_prompt
from acp_bridge._model.budget import Budget
from acp_bridge._model.errors import BridgeError, quote, suggest
from acp_bridge._model.types import Limits, Permissions, Result
from acp_bridge._providers.bases import profile_of

_LAST_WORDS_SECONDS = 1
_FLAWS = {"substituted": "another model answered", "denied": "a tool call was refused"}


def _flaws(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> list[str]:
    names = [name.strip() for names in given for name in names.split(",")]
    for name in names:
        if name not in _FLAWS:
            raise click.BadParameter(f"{quote(name)}. {suggest(name, _FLAWS, 'Choose from')}")
    return list(dict.fromkeys(names))


def _seconds(
    context: click.Context, parameter: click.Parameter, given: float | None
) -> float | None:
    if given is not None and not 0 < given <= 1e8:
        raise click.BadParameter("Give a number of seconds above 0, and at most 100,000,000.")
    return given


@click.command(short_help="Send a prompt and stream the answer.")
@click.argument(
    "provider_name", metavar="[PROVIDER]", required=False, shell_complete=complete_provider
)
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
    help="Where the agent works. Default: the session's folder, or this one.",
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
    help="For a new session: fail if the agent loses its conversation (the default), or go on "
    "from the transcript.",
)
@click.option(
    "--checkpoints",
    is_flag=True,
    help="For a new session: keep what each turn changes, for `sessions diff` and `rewind`.",
)
@click.option(
    "--permissions",
    "policy",
    type=click.Choice(["deny", "read", "write", "all", "ask"]),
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
    "-c",
    "--continue",
    "continues",
    is_flag=True,
    help="Resume the latest saved session in this folder, on PROVIDER if that is given.",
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
@click.option(
    "--output-schema",
    type=click.Path(dir_okay=False),
    metavar="FILE",
    help="A JSON Schema for the answer. Only the value is then printed.",
)
@click.option(
    "--timeout",
    type=float,
    callback=_seconds,
    metavar="SECONDS",
    help="Cancel the run after this long, and exit with 6.",
)
@click.option(
    "--fail-on",
    metavar="substituted,denied",
    multiple=True,
    callback=_flaws,
    help="Exit with 8 if another model answered, or a tool call was refused.",
)
@trust_option
@sandbox_options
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
    provider_name: str | None,
    prompt: str | None,
    attach: tuple[str, ...],
    policy: Literal["deny", "read", "write", "all", "ask"] | None,
    continues: bool,
    no_commands: bool,
    max_tokens: int | None,
    max_cost: float | None,
    max_tool_calls: int | None,
    output_schema: str | None,
    timeout: float | None,
    fail_on: list[str],
    **wanted: Any,
) -> None:
    """Send PROMPT to PROVIDER and stream the answer. Without PROMPT, or with -, read stdin.

    PROVIDER is a built-in, such as claude, codex or fake, or one from the config file. Nothing is
    saved without --session. With a session that exists, or with --continue, PROVIDER may be left
    out.
    """
    deadline = time.monotonic() + (timeout or math.inf)
    if continues:
        if wanted["name"] is not None:
            raise click.UsageError("--continue cannot go with --session. Give one of the two.")
        on_provider = None if wanted["switch"] else named_provider(settings, provider_name, prompt)
        latest = latest_session(settings, wanted["cwd"] or ".", on_provider)
        # Here --cwd only says where to look. The session stays where it is.
        wanted |= {"name": latest.name or latest.id, "cwd": latest.cwd}
    provider, prompt = provider_and_prompt(settings, provider_name, prompt, wanted["name"])
    target = Target(provider, **wanted)
    settings.session = target.name
    budget = Budget(tokens=max_tokens, cost=max_cost, tool_calls=max_tool_calls)
    keyboard = permissions.open_keyboard() if policy in (None, "ask") else None
    if policy == "ask" and keyboard is None:
        raise click.UsageError(
            "--permissions ask needs a terminal. Choose deny, read, write or all."
        )
    limit = (settings.config.limits or Limits()).message_bytes
    try:
        with interruptible(timeout):
            schema = None if output_schema is None else content.schema(output_schema, limit)
            parts = content.gather(prompt, attach, limit)
    except Overdue:
        raise _overdue(timeout, None) from None
    get_session = target.resume if target.exists(settings) or continues else target.create
    bridge, interrupts = settings.bridge(persist=target.name is not None), Interrupts()

    async def work() -> Result:
        renderer = Renderer(
            settings, discards_text=profile_of(provider).discards_text, typed=schema is not None
        )
        answerer: Permissions | None = policy
        if keyboard is not None:
            answerer = partial(permissions.ask, keyboard, renderer)
        async with bridge:
            with anyio.move_on_after(deadline - time.monotonic()):
                interrupts.session = session = await get_session(bridge, answerer)
                stream = session.stream(
                    parts, commands=not no_commands, budget=budget, output=schema
                )
                result = await _turn(session, stream, renderer, interrupts)
                await renderer.result(result, session, asked=keyboard is not None)
                return result
        with anyio.move_on_after(_LAST_WORDS_SECONDS):
            await renderer.end_answer()
        raise _overdue(timeout, interrupts.partial)

    result = run_async(work, interrupts)
    if flaws := [name for name in fail_on if getattr(result, name)]:
        for name in flaws:
            output.note(f"error: --fail-on {name}: {_FLAWS[name]}.", "red")
        raise click.exceptions.Exit(UNWANTED)
    if result.stop_reason != "end_turn":
        raise click.exceptions.Exit(UNFINISHED)


async def _turn(
    session: Session,
    stream: AbstractAsyncContextManager[Turn],
    renderer: Renderer,
    interrupts: Interrupts,
) -> Result:
    turn = None
    try:
        with ExitStack() as starting:
            starting.enter_context(output.spinner(f"Starting {session.provider}"))
            async with stream as turn:
                starting.close()
                if content.stdin_has_unread_data():
                    output.note("stdin is not sent. To send it too, add --attach -.", "yellow")
                await renderer.follow(turn)
    except BridgeError:
        await renderer.end_answer()
        raise
    finally:
        interrupts.partial = _so_far(turn) if turn else None
    await renderer.end_answer()
    return turn.result


def _so_far(turn: Turn) -> Result | None:
    try:
        return turn.result
    except BridgeError as error:
        return error.partial


def _overdue(timeout: float | None, partial: Result | None) -> BridgeError:
    message = (
        f"The run took more than {timeout:g} s, and was stopped. Try again, or raise --timeout."
    )
    error = BridgeError("timeout", message, retryable=True)
    error.prompt_sent, error.partial = partial is not None, partial
    return error

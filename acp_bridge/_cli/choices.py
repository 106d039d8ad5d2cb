"""`acp-bridge models`, `set-model` and `set-option`."""

import click

from acp_bridge._api.bridge import sessions_of
from acp_bridge._cli import output, stored
from acp_bridge._cli.options import (
    Settings,
    common_options,
    complete_provider,
    install_option,
    json_option,
    sandbox_options,
    trace_option,
    trust_option,
)
from acp_bridge._cli.signals import run_async
from acp_bridge._model.errors import quote, suggest
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Change, Offered, Option
from acp_bridge._providers.bases import profile_of, unlisted_globs

_clear_option = click.option("--clear", is_flag=True, help="Stop enforcing the choice.")


@click.command()
@click.argument("name", metavar="PROVIDER", shell_complete=complete_provider)
@click.option("-m", "--model", metavar="ID", help="Show the options that this model has.")
@trust_option
@sandbox_options
@json_option
@trace_option
@install_option
@common_options
@click.pass_obj
def models(settings: Settings, name: str, model: str | None) -> None:
    """List an agent's models and options.

    Starts PROVIDER to ask it, and sends no prompt. A star marks each current value.
    """
    provider = settings.provider(name)

    async def work() -> Offered:
        async with settings.bridge(persist=False) as bridge:
            session = await bridge.create_session(provider, cwd=".", model=model)
            with output.spinner(f"Starting {name}"):
                await session.start()
            return await session.offered()

    offered, unlisted = run_async(work), unlisted_globs(provider)
    if settings.json:
        about = {"model": offered.model, "models": offered.models, "unlisted_models": unlisted}
        output.print_json({"provider": name, **about, "options": offered.options})
        return
    if listed := offered.option("model"):
        rows = [
            (c.value + " *" * (c.value == listed.current), c.name, c.description or "")
            for c in listed.choices
        ]
        output.print_table(("MODEL", "NAME", "DESCRIPTION"), rows)
    else:
        output.note(f"{name} lists no models.")
    if others := [option for option in offered.options if option is not listed]:
        output.say("")
        output.print_table(("OPTION", "VALUES"), [(o.id, _values(o)) for o in others])
    if unlisted:
        output.note(f"\n{name} also runs unlisted ids like {', '.join(unlisted)}.", "dim")


def _values(option: Option) -> str:
    values = [False, True] if option.type == "boolean" else option.values
    return ", ".join(output.spelled(v) + " *" * (v == option.current) for v in values)


@click.command("set-model")
@stored.session_argument
@click.argument("model", required=False)
@_clear_option
@json_option
@common_options
@click.pass_obj
def set_model(settings: Settings, name: str, model: str | None, clear: bool) -> None:
    """Choose a saved session's model.

    Starts nothing. The agent checks the choice at the next run, before the prompt is sent.
    """
    if clear == (model is not None):
        raise click.UsageError("Give either MODEL or --clear.")
    _choose(settings, name, "model", model)


@click.command("set-option")
@stored.session_argument
@click.argument("config_id", metavar="ID")
@click.argument("value", required=False)
@_clear_option
@json_option
@common_options
@click.pass_obj
def set_option(
    settings: Settings, name: str, config_id: str, value: str | None, clear: bool
) -> None:
    """Choose a saved session's option, such as effort or mode.

    Starts nothing. The agent checks the choice at the next run, before the prompt is sent.
    """
    if value is None and "=" in config_id:  # as --option spells it
        config_id, _, value = config_id.partition("=")
    if clear == (value is not None):
        raise click.UsageError("Give either VALUE or --clear.")
    _choose(settings, name, config_id, value)


def _choose(settings: Settings, name: str, config_id: str, value: str | None) -> None:
    async def work() -> Change:
        async with settings.bridge() as bridge:
            session = await bridge.open_session(name)
            change = await session.set_config_option(config_id, value)
            if config_id == "model" and change.model:
                state = sessions_of(bridge).opened(session.id)
                assert state
                _warn_unless_offered(change.model, state.record.provider, state.runtime.offer)
            return change

    change = run_async(work)
    if settings.json:
        output.print_json(change)
        return
    chosen = output.assignments({"model": change.model, **change.config_options})
    output.note(f"Saved for the next run of {name}: {chosen or 'no choices'}")


def _warn_unless_offered(model: str, provider: Provider, offered: Offered | None) -> None:
    """No more than a warning, as the offer may have changed since."""
    routing = profile_of(provider).routing
    if offered and offered.models and not routing.offered_as(model, offered.models):
        known = suggest(model, offered.models, "It offered")
        output.note(
            f"warning: {provider.name} did not list {quote(model)} when it last ran. {known}",
            "yellow",
        )

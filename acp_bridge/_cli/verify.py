"""`acp-bridge verify`."""

import json
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from acp_bridge._cli import output
from acp_bridge._cli.failures import FAILED, NOT_READY
from acp_bridge._cli.options import (
    GATEWAY_MODES,
    Settings,
    common_options,
    complete_provider,
    install_option,
    json_option,
)
from acp_bridge._cli.signals import run_async
from acp_bridge._model.errors import BridgeError, quote, suggest
from acp_bridge._version import __version__

if TYPE_CHECKING:
    from acp_bridge.testing._subject import Subject
    from acp_bridge.testing._trial import Verdict

_COLOURS = {"pass": "green", "fail": "red"}


class _Verify(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A bare `--gateway` means `enforce`, and must not take the provider for its value."""
        words = [
            "--gateway=enforce" if word == "--gateway" and after not in GATEWAY_MODES else word
            for word, after in pairwise([*args, ""])
        ]
        return super().parse_args(ctx, words)


@click.command(cls=_Verify, short_help="Check that an agent runs the model you choose.")
@click.argument("name", metavar="PROVIDER", shell_complete=complete_provider)
@click.option(
    "--scenario", "wanted", metavar="NAME", multiple=True, help="Run only this one. Repeatable."
)
@click.option(
    "--api",
    type=click.Choice(["anthropic", "openai", "chat", "gemini"]),
    help="The model API that an agent without a base calls: openai is Responses, and chat is "
    "Chat Completions.",
)
@click.option(
    "--env",
    metavar="NAME=VALUE",
    multiple=True,
    help="A variable for the agent; {url} and {key} stand for the stub's. Repeatable.",
)
@click.option(
    "--file",
    "files",
    metavar="PATH=TEMPLATE",
    multiple=True,
    help="A file for the agent's throwaway home, with the same placeholders. Repeatable.",
)
@click.option(
    "--model",
    "models",
    metavar="ID",
    multiple=True,
    help="A model to try, in place of those that it lists. Give two.",
)
@click.option(
    "--gateway",
    type=click.Choice(GATEWAY_MODES),
    default="auto",
    help="The gateway's mode in each scenario. With no value: enforce.",
)
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the outcomes here as JSON, with each failure's wire trace.",
)
@json_option
@install_option
@common_options
@click.pass_obj
def verify(
    settings: Settings,
    name: str,
    wanted: tuple[str, ...],
    api: str | None,
    env: tuple[str, ...],
    files: tuple[str, ...],
    models: tuple[str, ...],
    gateway: str,
    report: Path | None,
) -> None:
    """Check that an agent runs the model you choose, with no account.

    Runs your own agent against a local stub of its model's API, with a dummy key and a throwaway
    home. Exits with 1 if a scenario fails, and with 5 if no model call could be witnessed.
    """
    from acp_bridge.testing._subject import Subject

    subject = Subject.of(
        settings.provider(name), api, env, not settings.no_install, files=files, models=models
    ).through(gateway)
    scenarios = _scenarios_named(wanted)
    if report:
        _write(report, "", "a")  # a bad path is better known before the run
    verdicts, traits = run_async(lambda: _run(subject, scenarios, settings))
    counts = Counter(verdict.outcome for verdict in verdicts)
    summary: dict[str, Any] = {
        "provider": name,
        "bridge_version": __version__,
        "outcomes": dict(counts),
    }
    if traits:
        summary["traits"] = traits
    if report:
        entries = [_entry(verdict) | {"trace": verdict.trace} for verdict in verdicts]
        _write(report, json.dumps(summary | {"scenarios": entries}, indent=2) + "\n", "w")
    if settings.json:
        output.print_json({"kind": "summary", **summary})
    else:
        output.print_table(["scenario", "outcome", "model seen", "detail"], map(_row, verdicts))
        output.note(f"{name}: {', '.join(f'{n} {outcome}' for outcome, n in counts.items())}")
        if traits:
            _show_traits(subject, traits)
    if counts["fail"]:
        if not report:
            output.note("hint: --report FILE keeps each failure's wire trace.")
        raise click.exceptions.Exit(FAILED)
    if counts["unverified"] and not any(verdict.models for verdict in verdicts):
        output.note(f"hint: No model call was witnessed. Give {name} a base, or name its --api.")
        raise click.exceptions.Exit(NOT_READY)


def _show_traits(subject: "Subject", traits: dict[str, Any]) -> None:
    from acp_bridge.testing._mending import as_toml

    where = "in that table of" if subject.provider.traits else "at the end of"
    output.note(f"hint: The traits on stdout did better. Put them {where} your config file.")
    output.say("")
    for line in as_toml(subject.provider.name, traits):
        output.say(line)


def _scenarios_named(wanted: tuple[str, ...]) -> list[str]:
    from acp_bridge.testing._scenarios import SCENARIOS

    for name in wanted:
        if name not in SCENARIOS:
            known = suggest(name, SCENARIOS, "The scenarios are")
            raise BridgeError("invalid_argument", f"There is no scenario {quote(name)}. {known}")
    return [name for name in SCENARIOS if name in wanted or not wanted]


async def _run(
    subject: "Subject", names: list[str], settings: Settings
) -> tuple[list["Verdict"], dict[str, Any]]:
    """The verdicts, and the traits that would mend some of them."""
    from acp_bridge.testing._mending import mend
    from acp_bridge.testing._scenarios import SCENARIOS
    from acp_bridge.testing._trial import Verdict, run

    verdicts: list[Verdict] = []
    traits: dict[str, Any] = {}
    for number, name in enumerate(names, 1):
        if verdicts and not verdicts[0].started:
            verdict = Verdict(name, "unverified", "not run, since the agent did not start")
        else:
            with output.spinner(f"{subject.provider.name}: {name} ({number} of {len(names)})"):
                verdict = await run(name, SCENARIOS[name], subject)
                traits = await mend(verdict, SCENARIOS[name], subject, traits)
        if settings.json:
            output.print_json({"kind": "scenario", **_entry(verdict)})
        verdicts.append(verdict)
    return verdicts, traits


def _entry(verdict: "Verdict") -> dict[str, Any]:
    return {name: getattr(verdict, name) for name in ("scenario", "outcome", "models", "detail")}


def _row(verdict: "Verdict") -> list[output.Cell]:
    outcome = (verdict.outcome, _COLOURS.get(verdict.outcome, "yellow"))
    return [verdict.scenario, outcome, ", ".join(verdict.models) or "-", verdict.detail]


def _write(report: Path, text: str, mode: str) -> None:
    try:
        with report.open(mode) as file:
            file.write(text)
    except OSError as error:
        message = f"Cannot write the report to {report}: {error.strerror}. Choose another file."
        raise BridgeError("invalid_argument", message) from None

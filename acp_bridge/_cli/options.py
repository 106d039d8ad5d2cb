"""The options that commands share. Each fills in the `Settings` that `click.pass_obj` hands on."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import click

from acp_bridge._api.bridge import Bridge, hide_from_agents
from acp_bridge._cli import config, output
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider, Sandbox
from acp_bridge._providers.bases import BASES
from acp_bridge._providers.registry import Registry

F = TypeVar("F", bound=Callable[..., Any])

GATEWAY_MODES = ("auto", "off", "observe", "enforce")


@dataclass
class Settings:
    state_dir: Path | None = None
    store: str | None = field(default=None, repr=False)
    lease_seconds: float = 30
    config_file: Path | None = None
    json: bool = False
    trace: Path | None = None
    no_install: bool = False
    trust_folder: bool | None = None
    no_sandbox: bool = False
    allow_read: tuple[str, ...] = ()
    allow_write: tuple[str, ...] = ()
    gateway: str | None = None
    allowed_models: tuple[str, ...] = ()
    verbose: int = 0
    session: str | None = None
    """The session that the command is about, for the advice that follows an error."""

    @cached_property
    def config(self) -> config.Config:
        return config.load(self.config_file)

    @cached_property
    def providers(self) -> Sequence[Provider]:
        """Those of the config file. Flags override their fields, and the built-in ones' too."""
        names = ("trust_folder", "gateway", "allowed_models")
        flags = {name: value for name in names if (value := getattr(self, name)) not in (None, ())}
        allows = self.allow_read or self.allow_write
        if self.no_sandbox and allows:
            raise click.UsageError("--no-sandbox cannot go with --allow-read or --allow-write.")
        if not (flags or allows or self.no_sandbox):
            return self.config.providers
        known = {name: Provider(name=name) for name in BASES}
        known |= {provider.name: provider for provider in self.config.providers}
        return [
            Provider(**dict(provider) | flags | self._sandbox_field(provider))
            for provider in known.values()
        ]

    def _sandbox_field(self, provider: Provider) -> dict[str, Any]:
        if not (self.allow_read or self.allow_write):
            return {"sandbox": False} if self.no_sandbox else {}
        own = provider.sandbox or Sandbox()
        read, write = [*own.read, *self.allow_read], [*own.write, *self.allow_write]
        return {"sandbox": Sandbox(read=read, write=write)}

    @property
    def store_url(self) -> str | None:
        """Either flag wins over the variable."""
        if self.store or self.state_dir:
            return self.store
        return os.environ.get("ACP_BRIDGE_STORE") or None

    def provider(self, name: str) -> Provider:
        """The config file's provider of this name, or else the built-in one."""
        return Registry(self.providers).get(name)

    def bridge(self, **arguments: Any) -> Bridge:
        bridge = Bridge(
            state_dir=self.state_dir,
            store=self.store_url,
            lease_seconds=self.lease_seconds,
            providers=self.providers,
            limits=self.config.limits,
            install=not self.no_install,
            trace=self.trace,
            **arguments,
        )
        if self.config.path:
            hide_from_agents(bridge, self.config.path)
        return bridge


def _remember(context: click.Context, parameter: click.Parameter, value: object) -> None:
    settings = context.ensure_object(Settings)
    if value == "":  # an unset shell variable, which as a path would mean this directory
        raise click.BadParameter(f"The {'URL' if parameter.name == 'store' else 'path'} is empty.")
    if isinstance(value, str) and isinstance(parameter.type, click.Path):
        value = Path(os.path.expanduser(value))
    if value:  # `sessions` and its sub-command each have the option, and one may leave it out
        setattr(settings, str(parameter.name), value)
    output.show_logs(settings.verbose)


def _shared(*names: str, **attributes: Any) -> Callable[[F], F]:
    return click.option(*names, expose_value=False, callback=_remember, **attributes)


def common_options(command: F) -> F:
    """Where sessions are kept, `--config` and `-v`, which every command has."""
    command = _shared("-v", "--verbose", count=True, help="Log more. Twice for debugging.")(command)
    command = _shared(
        "--config",
        "config_file",
        type=click.Path(dir_okay=False, readable=False),
        help="TOML file of providers and limits. Default: $ACP_BRIDGE_CONFIG, or the user's.",
    )(command)
    command = _shared(
        "--lease-seconds",
        type=click.FloatRange(1, 3600),
        metavar="SECONDS",
        help="With --store: how long a host that has died keeps its sessions. Default: 30.",
    )(command)
    command = _shared(
        "--store",
        metavar="URL",
        help="Keep sessions in PostgreSQL. Default: $ACP_BRIDGE_STORE, without --state-dir.",
    )(command)
    return _shared(
        "--state-dir",
        type=click.Path(file_okay=False),
        metavar="DIR",
        help="Where sessions are kept. Default: $ACP_BRIDGE_STATE_DIR, or the user's.",
    )(command)


json_option = _shared("--json", is_flag=True, help="Print one JSON object per line.")
install_option = _shared("--no-install", is_flag=True, help="Never install a missing agent.")
trace_option = _shared(
    "--trace",
    type=click.Path(dir_okay=False),
    help="Add every ACP message to this file, with secrets masked.",
)
suspend_option = click.option(
    "--suspend-after",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="End an agent's process once it has been idle this long.",
)


def _remember_field(context: click.Context, parameter: click.Parameter, value: object) -> None:
    setattr(context.ensure_object(Settings), str(parameter.name), value)


trust_option = click.option(
    "--trust-folder/--no-trust-folder",
    default=None,
    expose_value=False,
    callback=_remember_field,
    help="Whether the folder's own settings, hooks and MCP servers apply. "
    "Default: no, though they may run commands under --permissions write or all.",
)


def sandbox_options(command: F) -> F:
    """`--no-sandbox`, `--allow-read` and `--allow-write`."""
    for verb in ("write", "read"):
        command = click.option(
            f"--allow-{verb}",
            type=click.Path(exists=True, resolve_path=True),
            metavar="DIR",
            multiple=True,
            expose_value=False,
            callback=_remember_field,
            help=f"A further path that the agent may {verb} in its sandbox. Repeatable.",
        )(command)
    no_sandbox = _shared("--no-sandbox", is_flag=True, help="Do not confine the agent.")
    return no_sandbox(command)


def gateway_options(command: F) -> F:
    """`--gateway` and `--allow-model`."""
    command = click.option(
        "--allow-model",
        "allowed_models",
        metavar="GLOB",
        multiple=True,
        expose_value=False,
        callback=_remember_field,
        help="A further model that the gateway lets through. Repeatable.",
    )(command)
    return click.option(
        "--gateway",
        type=click.Choice(GATEWAY_MODES),
        expose_value=False,
        callback=_remember_field,
        help="observe sees every request to the model, and enforce also refuses those for another. "
        "Default: auto, which turns it on where it can.",
    )(command)


def _pairs(
    context: click.Context, parameter: click.Parameter, given: tuple[str, ...]
) -> dict[str, str]:
    parts = [pair.partition("=") for pair in given]
    if not all(equals for _, equals, _ in parts):
        raise click.BadParameter("Write it as ID=VALUE, such as effort=high.")
    return {config_id: value for config_id, _, value in parts}


def choice_options(command: F) -> F:
    """`--model` and `--option`, which reach the command as `model` and `options`."""
    command = click.option(
        "-o",
        "--option",
        "options",
        metavar="ID=VALUE",
        multiple=True,
        callback=_pairs,
        help="Set an option, such as effort=high. Repeatable.",
    )(command)
    return click.option(
        "-m", "--model", metavar="ID", help="The model; `acp-bridge models PROVIDER` lists them."
    )(command)


def complete_provider(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    try:
        defined = [provider.name for provider in context.ensure_object(Settings).config.providers]
    except BridgeError:  # running the command will report it
        defined = []
    return [name for name in dict.fromkeys([*BASES, *defined]) if name.startswith(start)]

"""From the flags of `run` to the session that its prompt goes to."""

import os
from dataclasses import dataclass
from difflib import get_close_matches

import click
from anyio.to_thread import run_sync

from acp_bridge._api.bridge import Bridge, sessions_of
from acp_bridge._api.session import Session, session_for
from acp_bridge._cli import output, stored
from acp_bridge._cli.options import Settings
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import Provider
from acp_bridge._model.snapshot import OnLost, Snapshot
from acp_bridge._model.types import Permissions
from acp_bridge._providers.bases import BASES
from acp_bridge._runner.change import KEEP, RequestedChange
from acp_bridge._service.lifecycle import Hooks
from acp_bridge._service.methods import call_to, dispatch
from acp_bridge._session.arguments import Callbacks


@dataclass(frozen=True)
class Target:
    provider: Provider
    name: str | None
    cwd: str | None
    model: str | None
    options: dict[str, str]
    switch: bool
    no_history: bool
    rebind: bool
    additional_dirs: tuple[str, ...]
    adopt: str | None
    on_lost: OnLost | None
    checkpoints: bool

    def __post_init__(self) -> None:
        if self.name is None and (self.switch or self.rebind):
            raise click.UsageError("--switch and --rebind need --session NAME or --continue.")
        if self.no_history and not self.switch:
            raise click.UsageError("--no-history needs --switch.")
        RequestedChange.initial(
            self.model, self.options
        )  # refused before the session is moved or rebound

    def exists(self, settings: Settings) -> bool:
        """Whether there is a session to resume."""
        if self.name is None:
            return False
        try:
            record = stored.record(settings, self.name)
        except BridgeError as error:
            if error.kind != "session_not_found" or self.switch or self.rebind:
                raise
            return False
        self._check_unchanged(record)
        return True

    def _check_unchanged(self, record: Snapshot) -> None:
        """What only a new session takes may be repeated, and must not pass for a change."""
        pairs = {
            "--add-dir": (set(self.additional_dirs), set(record.additional_dirs)),
            "--adopt": (self.adopt, record.provider_session_id),
            "--on-lost": (self.on_lost, record.on_lost),
            "--checkpoints": (self.checkpoints, record.checkpoints),
        }
        for flag, (given, saved) in pairs.items():
            if given and given != saved:
                raise click.UsageError(
                    f"Session {quote(self.name)} exists, and {flag} cannot change it. "
                    "Leave that out, or name a new session."
                )

    async def create(self, bridge: Bridge, permissions: Permissions | None) -> Session:
        session = await bridge.create_session(
            self.provider,
            cwd=self.cwd or ".",
            name=self.name,
            model=self.model,
            config_options=self.options,
            additional_dirs=self.additional_dirs,
            adopt=self.adopt,
            on_lost=self.on_lost or "raise",
            checkpoints=self.checkpoints,
            permissions=permissions,
        )
        if self.name is not None:  # a mistyped name must not pass for a resume
            output.note(f"session: {self.name} is new", "dim")
        return session

    async def resume(self, bridge: Bridge, permissions: Permissions | None) -> Session:
        # A switch replaces the owner anyway, and the old one may no longer be defined.
        sessions = sessions_of(bridge)
        opened = await dispatch(
            call_to(sessions, "open_session", str(self.name)),
            provider=self.provider,
            cwd=self.cwd,
            rebind=self.rebind or self.switch,
            hooks=Hooks(Callbacks(permissions)),
            same_name=True,  # Two in the config file may differ only in their login.
        )
        session = session_for(sessions, opened)
        where = session.snapshot().cwd
        if self.cwd is None and not await run_sync(_is_here, where):
            output.note(f"session: {self.name} works in {where}; --cwd DIR moves it", "yellow")
        if self.switch:
            await self._switch(session)
        elif self.model is not None or self.options:
            await session.configure(model=self.model or KEEP, config_options=self.options)
        return session

    async def _switch(self, session: Session) -> None:
        before = {"model": session.model, **session.config_options}
        change = await session.switch_provider(
            self.provider,
            model=self.model,
            config_options=self.options,
            history=not self.no_history,
        )
        after = {"model": change.model, **change.config_options}
        if dropped := output.assignments({k: v for k, v in before.items() if after.get(k) is None}):
            output.note(f"The switch does not carry over: {dropped}.", "yellow")


def latest_session(settings: Settings, directory: str, provider: Provider | None) -> Snapshot:
    """The one that `--continue` goes on with, which it names on stderr."""
    place = os.path.realpath(directory)
    here = [each for each in stored.records(settings) if os.path.realpath(each.cwd) == place]
    fitting = [each for each in here if provider is None or each.provider == provider.name]
    if not fitting:
        on_provider = f" on {provider.name}" if provider else ""
        message = (
            f"There is no saved session{on_provider} in {place}. "
            "`acp-bridge run PROVIDER PROMPT --session NAME` saves one."
        )
        if here:
            message += " Or leave out PROVIDER, or add --switch to move the latest session to it."
        raise BridgeError("session_not_found", message, remedy="list_sessions")
    # Editors open many sessions that never get a turn, and those would hide the one with the work.
    latest = max(fitting, key=lambda each: (_has_had_a_turn(each), each.updated_at))
    about = f"{latest.name or latest.id} on {latest.provider}"
    title = f": {latest.title}" if latest.title else ""
    output.note(output.one_line(f"session: continuing {about}{title}"), "dim")
    return latest


def _has_had_a_turn(record: Snapshot) -> bool:
    """The times alone do not tell for a fork, or for a record that was saved without them."""
    return record.updated_at != record.created_at or record.has_history or record.history_start > 0


def named_provider(settings: Settings, first: str | None, second: str | None) -> Provider | None:
    """The provider among the arguments of `run`. A lone argument may be the prompt instead."""
    if first is not None and (second is not None or first in _provider_names(settings)):
        return settings.provider(first)
    return None


def _provider_names(settings: Settings) -> list[str]:
    return list(dict.fromkeys([*BASES, *(provider.name for provider in settings.providers)]))


def provider_and_prompt(
    settings: Settings, first: str | None, second: str | None, session: str | None
) -> tuple[Provider, str | None]:
    """What the arguments of `run` mean. A session that exists makes its provider optional."""
    named = named_provider(settings, first, second)
    if named:
        return named, second
    names, lead = _provider_names(settings), "Name a provider"
    if session is not None:
        try:
            return settings.provider(stored.record(settings, session).provider), first
        except BridgeError as error:
            if error.kind != "session_not_found":
                raise
        lead = f"There is no session {quote(session)}. To begin it, name a provider"
    elif first and get_close_matches(first[:200], names):
        return settings.provider(first), None  # which refuses it, and suggests the right name
    raise click.UsageError(
        f'{lead} before the prompt, as in `acp-bridge run PROVIDER "PROMPT"`. '
        f"The providers are: {', '.join(names)}."
    )


def _is_here(directory: str) -> bool:
    try:
        return os.path.samefile(directory, ".")
    except OSError:
        return False

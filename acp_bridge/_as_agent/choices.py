"""What a client's pickers show of one session, and what a choice in them does."""

from collections.abc import Sequence
from typing import Any

from acp_bridge._api.bridge import Bridge, sessions_of
from acp_bridge._api.session import Session
from acp_bridge._as_agent.catalogue import Catalogue
from acp_bridge._as_agent.listing import NO_MODEL, other_options
from acp_bridge._as_agent.picker import model_picker, other_pickers
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import ClientServer, McpServer, Provider
from acp_bridge._model.types import Offered, Option, OptionValue
from acp_bridge._providers.bases import profile_of
from acp_bridge._runner.planner import Planner


class Choices:
    """Owns the options that the session's model has. The choices themselves are the session's."""

    def __init__(
        self,
        bridge: Bridge,
        session: Session,
        servers: Sequence[ClientServer],
        catalogue: Catalogue,
    ) -> None:
        self.servers = servers
        self._bridge = bridge
        self._session = session
        self._catalogue = catalogue
        self._seen: Offered | None = None
        """What the session's own process last offered, if that was for its present model."""

    @property
    def _provider(self) -> Provider:
        return sessions_of(self._bridge).providers.get(self._session.provider)

    def shown(self, *, takes_booleans: bool) -> list[dict[str, Any]]:
        session = self._session
        others = other_pickers(
            self._options(), session.config_options, takes_booleans=takes_booleans
        )
        return [model_picker(self._catalogue, session.provider, self._model()), *others]

    async def read_again(self) -> bool:
        """Whether another program has changed the choices, which it can while no process runs."""
        session = self._session
        if session.has_live_session:
            return False
        provider, before = session.provider, (session.model, session.config_options)
        await self._bridge.open_session(session.id)
        if session.provider != provider:
            with_ours = with_servers(self._provider, self.servers)
            await self._bridge.open_session(session.id, provider=with_ours)
        elif (session.model, session.config_options) == before:
            return False
        await self.refresh()
        return True

    async def refresh(self) -> None:
        """Take in the session's own offer, which is truer than the saved list. Starts nothing."""
        session = self._session
        offered = await session.offered() if session.agent else None
        if offered and session.model:
            routing = profile_of(self._provider).routing
            if not routing.offered_as(session.model, [offered.model or ""]):
                offered = None
        self._seen = offered

    async def choose(self, config_id: str, value: OptionValue) -> None:
        """All or nothing. It is checked now, even if the provider has yet to start."""
        if config_id == "model":
            await self._choose_model(value)
        elif value == "default" and self._lacks_default(config_id):
            await self._session.set_config_option(config_id, None)
        else:
            await self._session.set_config_option(config_id, self._checked(config_id, value))
        await self.refresh()

    def is_mode(self, native_id: str) -> bool:
        mode = Offered(options=self._options()).option("mode")
        return bool(mode and mode.id == native_id)

    async def _choose_model(self, value: OptionValue) -> None:
        session = self._session
        is_current = value == f"{session.provider}:{self._model() or NO_MODEL}"
        if is_current and not self._catalogue.offers(session.provider):
            return
        provider, model, options = await self._catalogue.find(value)
        if provider.name != session.provider:
            await session.switch_provider(with_servers(provider, self.servers), model=model)
            return
        # A client cannot clear an option, and one that this model lacks would fail each turn.
        lacking: dict[str, None] = {}
        for config_id, chosen in session.config_options.items():
            try:
                Planner.of(provider).option_step(config_id, chosen, model, Offered(options=options))
            except BridgeError:
                lacking[config_id] = None
        await session.configure(model=model, config_options=lacking)

    def _checked(self, config_id: str, value: OptionValue) -> OptionValue:
        offered, planner = Offered(options=self._options()), Planner.of(self._provider)
        return planner.option_step(config_id, value, self._session.model, offered).value

    def _lacks_default(self, config_id: str) -> bool:
        """The picker then shows "default" for a value that is not known."""
        option = Offered(options=self._options()).option(config_id)
        return bool(option and option.current is None and "default" not in option.values)

    def _model(self) -> str | None:
        """As the list spells it, which a saved choice may not."""
        listing = self._catalogue.listing(self._session.provider)
        chosen, listed = self._session.model, [model.value for model in listing.models]
        if chosen:
            return profile_of(self._provider).routing.offered_as(chosen, listed) or chosen
        return (self._seen and self._seen.model) or listing.default

    def _options(self) -> tuple[Option, ...]:
        saved = self._catalogue.listing(self._session.provider).options
        options = (
            other_options(self._seen) if self._seen else saved.get(self._model() or NO_MODEL, ())
        )
        # Unless a mode is chosen, each turn begins in the one that asks, wherever the last ended.
        mode = Offered(options=options).option("mode")
        asking = [
            id_ for id_ in profile_of(self._provider).asking_modes if mode and id_ in mode.values
        ]
        return tuple(
            option.model_copy(update={"current": asking[0]})
            if option is mode and asking
            else option
            for option in options
        )


def with_servers(provider: Provider, servers: Sequence[ClientServer]) -> Provider:
    """With the client's MCP servers. One with the name of a provider's own takes its place."""
    own = {server.name for server in provider.mcp_servers}
    given = [McpServer(**dict(server)) if server.name in own else server for server in servers]
    names = {server.name for server in given}
    kept = [server for server in provider.mcp_servers if server.name not in names]
    fields: dict[str, Any] = {**dict(provider), "mcp_servers": [*kept, *given]}
    return Provider(**fields)

"""`Session`: the choices that someone made, and a disposable process that carries them out."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from acp_bridge._content import Content, to_blocks
from acp_bridge._errors import BridgeError
from acp_bridge._providers.provider import Provider
from acp_bridge._session import changes
from acp_bridge._session.callbacks import Callbacks
from acp_bridge._session.choices import KEEP, Keep, Options, Wish, check_id
from acp_bridge._session.handle import Handle
from acp_bridge._session.keeper import OnChange
from acp_bridge._session.runner import Runner
from acp_bridge._session.turn import Turn
from acp_bridge._store.record import Snapshot
from acp_bridge._types import (
    Change,
    ElicitationCallback,
    Message,
    Offered,
    OptionValue,
    Permissions,
    Result,
)
from acp_bridge.events import Event


class Session:
    """Made by `Bridge`. It may be used from any task on the bridge's event loop."""

    def __init__(self, handle: Handle, fork: "Fork") -> None:
        self._handle = handle
        self._runner = handle.runner
        self._keeper = handle.runner.keeper
        self._fork = fork

    def __repr__(self) -> str:
        return f"<Session {self.id} on {self.provider!r}, model {self.model!r}>"

    @property
    def id(self) -> str:
        return self._keeper.id

    @property
    def name(self) -> str | None:
        return self._keeper.record.name

    @property
    def provider(self) -> str:
        """The provider's name."""
        return self._keeper.record.provider

    @property
    def model(self) -> str | None:
        """The chosen model. None leaves it to the provider."""
        return self._keeper.record.model

    @property
    def config_options(self) -> dict[str, OptionValue]:
        """A copy of the chosen options."""
        return dict(self._keeper.record.config_options)

    @property
    def has_live_session(self) -> bool:
        """Whether a process is running and holds this session. Starts nothing, never blocks."""
        return self._runner.live is not None

    def snapshot(self) -> Snapshot:
        """The record, to keep elsewhere and give to `Bridge.restore_session`."""
        return self._keeper.record

    async def transcript(self) -> list[Message]:
        """The text of the conversation, across providers, with the keys that we passed masked."""
        self._handle.check_open()
        transcript = await self._runner.host.store.run(lambda tables: tables.transcript(self.id))
        return transcript.messages

    async def offered(self) -> Offered:
        """The provider's models and options. Starts it only if none were ever seen."""
        self._handle.check_open()
        if not self._seen_offer():
            try:
                await self.start()
            except BridgeError:
                # The offer is what the caller needs in order to correct a bad choice.
                if not self._seen_offer():
                    raise
        return self._seen_offer() or Offered()

    async def memory_usage(self) -> int | None:
        """The resident bytes of the provider's whole process tree, or None if it is not live."""
        connection = self._runner.live
        return await connection.process.client.child.memory() if connection else None

    async def set_model(self, model: str | None) -> Change:
        """Choose the model. None stops enforcing one."""
        return await self.configure(model=model)

    async def set_config_option(self, config_id: str, value: OptionValue | None) -> Change:
        """Choose an option, such as `effort` or `mode`. None stops enforcing it."""
        self._handle.check_open()
        return await self.configure(config_options={check_id(config_id, "An option's id"): value})

    async def configure(
        self, *, model: str | Keep | None = KEEP, config_options: Options | None = None
    ) -> Change:
        """Change the model and options together: all of them, or none."""
        self._handle.check_open()
        wish = Wish.checked(model, config_options)
        change = partial(changes.configure, self._runner, wish)
        return await self._handle.result(self._handle.change(change))

    async def switch_provider(
        self,
        provider: str | Provider,
        *,
        model: str | None = None,
        config_options: Options | None = None,
        history: bool = True,
    ) -> Change:
        """Go on with another provider, or afresh with the same, after the turns already asked for.

        No model or option carries over. The transcript does, unless `history` is False.
        """
        self._handle.check_open()
        target = self._runner.host.providers.get(provider)
        wish = Wish.initial(model, config_options)
        switch = partial(changes.switch_provider, self._runner, target, wish, history)
        return await self._handle.result(self._handle.switch("switch_provider", switch))

    async def prompt(self, content: Content, *, commands: bool = True) -> Result:
        """Run one turn, after those already asked for. Starts the provider if need be.

        With `commands` False, a prompt that looks like a slash command is plain text.
        """
        self._handle.check_open()
        job = self._handle.queue_turn(to_blocks(content), streaming=False, commands=commands)
        turn = Turn(job)
        try:
            await job.done.wait()
        finally:
            await turn._close()
        return turn.result

    @asynccontextmanager
    async def stream(self, content: Content, *, commands: bool = True) -> AsyncIterator[Turn]:
        """As `prompt`, with events. The block begins once the prompt is sent.

        Leaving it early cancels the turn.
        """
        self._handle.check_open()
        turn = Turn(self._handle.queue_turn(to_blocks(content), streaming=True, commands=commands))
        try:
            await turn._wait_until_sent()
            with self._handle.reading(turn):
                yield turn
        finally:
            error = await turn._close()
        if error:
            raise error

    async def cancel(self) -> None:
        """End the running turn, if there is one, and wait for that. Queued turns still run."""
        self._handle.check_open()
        await self._handle.cancel_turn()

    def events(self) -> AsyncIterator[Event]:
        """What happens between turns, until the session is closed. Each event is given once."""
        return self._runner.backlog

    async def start(self) -> None:
        """Start the provider and apply the choices now, so that the first prompt need not."""
        await self._handle.result(self._handle.between_turns("start", self._runner.warm_up))

    async def suspend(self) -> None:
        """End the process, after the turns already asked for. The next prompt resumes."""
        await self._handle.result(self._handle.between_turns("suspend", self._runner.stop))

    async def close(self) -> None:
        """End any turn, the process and this object. The record stays."""
        await self._handle.close()

    async def fork(
        self,
        *,
        name: str | None = None,
        model: str | Keep | None = KEEP,
        config_options: Options | None = None,
        provider: str | Provider | None = None,
        permissions: Permissions | None = None,
        on_change: OnChange | None = None,
        on_elicitation: ElicitationCallback | None = None,
    ) -> "Session":
        """A new session with this one's conversation and choices, and nothing else of it.

        Choices do not carry over to a different agent.
        """
        self._handle.check_open()
        wish = Wish.checked(model, config_options)
        callbacks = Callbacks(permissions, on_change, on_elicitation)
        target = None if provider is None else self._runner.host.providers.get(provider)
        handle, keeper = self._handle, self._keeper
        handle.refuse_own_work("fork")

        async def choices_now() -> Snapshot:
            await keeper.refresh(keeper.owner_of)
            return keeper.record

        async def fork() -> Session:
            chosen = await handle.result(choices)
            return await self._fork(self._runner, chosen, name, wish, target, callbacks)

        choices = handle.change(choices_now)  # later changes do not wait for the running turn
        return await handle.result(handle.between_turns("fork", fork))

    def _seen_offer(self) -> Offered | None:
        if connection := self._runner.live:
            return connection.offered
        return self._keeper.stored.offered or self._runner.last_offered


Fork = Callable[
    [Runner, Snapshot, str | None, Wish, Provider | None, Callbacks], Awaitable[Session]
]

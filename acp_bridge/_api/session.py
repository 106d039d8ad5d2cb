"""`Session`: the choices that someone made, and a disposable process that carries them out."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from acp_bridge._api.turn import Turn, TurnBlock
from acp_bridge._model.budget import Budget
from acp_bridge._model.content import Content, to_blocks
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import (
    AgentInfo,
    Change,
    Confinement,
    ElicitationCallback,
    Message,
    Offered,
    OptionValue,
    OutputT,
    Permissions,
    Result,
    Usage,
)
from acp_bridge._model.values import check_id
from acp_bridge._runner.change import KEEP, Keep, Options, RequestedChange
from acp_bridge._runner.output import Sink
from acp_bridge._runner.requests import check_form
from acp_bridge._session import configure
from acp_bridge._session.arguments import Callbacks, OnChange, check_name
from acp_bridge._session.ask import Aside
from acp_bridge._session.feed import TurnQueue
from acp_bridge._session.log.follow import Entries
from acp_bridge._session.log.questions import Answer
from acp_bridge._session.log.submit import submit
from acp_bridge._session.prompt import Prompt, cancel_turn, run_turn
from acp_bridge._session.scheduler import Kind, waits_for_itself
from acp_bridge._session.state import OpenSession
from acp_bridge._session.steer import steer_turn
from acp_bridge._session.typed_output import OutputSpec
from acp_bridge._tools.function import Tools, check_tools
from acp_bridge.entries import Entry
from acp_bridge.events import Event

if TYPE_CHECKING:
    from acp_bridge._service.manager import Manager

T = TypeVar("T")


@dataclass(frozen=True)
class ByKey:
    """A session as a JSON-RPC request names it: by id or name, and perhaps not open yet."""

    key: str
    on_use: Callable[["Session"], None] = lambda session: None
    """Is told which session that was, and may raise to refuse the call."""
    sink: Callable[[str], Sink] = lambda session_id: Sink()
    """Given the session's id, where the events of a `prompt` go."""


Target = OpenSession | ByKey


class Session:
    """Made by `Bridge`. It may be used from any task on the bridge's event loop."""

    # Every public coroutine here is also a JSON-RPC method. It must submit its request before it
    # first waits, and reach the session only through the argument that its work is given.

    def __init__(self, manager: "Manager", target: Target) -> None:
        self._manager = manager
        self._target = target

    def __repr__(self) -> str:
        return f"<Session {self.id} on {self.provider!r}, model {self.model!r}>"

    @property
    def id(self) -> str:
        return self.snapshot().id

    @property
    def name(self) -> str | None:
        return self.snapshot().name

    @property
    def provider(self) -> str:
        """The provider's name."""
        return self.snapshot().provider

    @property
    def model(self) -> str | None:
        """The chosen model. None leaves it to the provider."""
        return self.snapshot().model

    @property
    def config_options(self) -> dict[str, OptionValue]:
        """A copy of the chosen options."""
        return dict(self.snapshot().config_options)

    @property
    def agent(self) -> AgentInfo | None:
        """The agent's name, version and capabilities as last seen. Starts nothing."""
        return offer.agent if (offer := self._open().runtime.offer) else None

    @property
    def usage(self) -> Usage:
        """The tokens and cost of all its turns and side questions, and the latest context."""
        return self._open().totals.usage

    @property
    def has_live_session(self) -> bool:
        """Whether a process is running and holds this session. Starts nothing, never blocks."""
        return self._open().runtime.live is not None

    @property
    def sandbox(self) -> Confinement | None:
        """The back end and paths that hold the live process. None without one, or a sandbox."""
        agent = self._open().runtime.live
        confined = agent.process.plan.confined if agent else None
        return confined.summary if confined else None

    def snapshot(self) -> Snapshot:
        """The record, to keep elsewhere and give to `Bridge.restore_session`."""
        return self._open().record.snapshot

    async def transcript(self) -> list[Message]:
        """The text of the conversation, across providers, with the keys that we passed masked."""
        return (await self._run(Kind.READ, lambda session: session.record.transcript())).messages

    async def export(self) -> bytes:
        """The record, the transcript and the provider's files, for `Bridge.import_session`.

        It waits for the turns already asked for. The keys that we passed are masked.
        """
        from acp_bridge._session.export import export  # zipfile is slow to import

        return await self._run(Kind.BARRIER, export)

    async def offered(self) -> Offered:
        """The provider's models and options. Starts it only if none were ever seen."""
        return await self._run(Kind.READ, configure.offered)

    async def memory_usage(self) -> int | None:
        """The resident bytes of the provider's whole process tree, or None if it is not live."""

        async def measure(session: OpenSession) -> int | None:
            return await agent.process.memory() if (agent := session.runtime.live) else None

        try:
            return await self._run(Kind.STATUS, measure)
        except BridgeError as error:
            if error.kind != "session_closed":
                raise
            return None

    async def set_model(self, model: str | None) -> Change:
        """Choose the model. None stops enforcing one."""
        return await self.configure(model=model)

    async def set_config_option(self, config_id: str, value: OptionValue | None) -> Change:
        """Choose an option, such as `effort` or `mode`. None stops enforcing it."""
        self._check_open()
        return await self.configure(config_options={check_id(config_id, "An option's id"): value})

    async def configure(
        self, *, model: str | Keep | None = KEEP, config_options: Options | None = None
    ) -> Change:
        """Change the model and options together: all of them, or none."""
        self._check_open()
        change = RequestedChange.checked(model, config_options)
        return await self._run(Kind.CHANGE, partial(configure.configure, change=change))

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
        switch = partial(
            configure.switch_provider,
            provider=self._manager.providers.get(provider),
            change=RequestedChange.initial(model, config_options),
            history=history,
        )
        request = self._manager.submit(self._target, Kind.BARRIER, switch, resets_choices=True)
        return await request.result()

    async def prompt(
        self,
        content: Content,
        *,
        commands: bool = True,
        budget: Budget | None = None,
        output: OutputSpec[OutputT] | None = None,
    ) -> Result[OutputT]:
        """Run one turn, after those already asked for. Starts the provider if need be.

        With `commands` False, a prompt that looks like a slash command is plain text. A turn
        that uses up its `budget` is stopped, and raises `budget_exceeded`. With `output`, a type or
        a JSON Schema, the last message is read as such a value into `Result.output`.
        """
        self._check_open()
        prompt = Prompt.checked(content, commands=commands, budget=budget, output=output)
        target = self._target

        def work(session: OpenSession) -> Awaitable[Result]:
            sink = target.sink(session.record.id) if isinstance(target, ByKey) else Sink()
            return run_turn(session, prompt, sink)

        await (request := self._manager.submit(target, Kind.TURN, work)).wait()
        return request.outcome(prompt.never_sent)

    @asynccontextmanager
    async def stream(
        self,
        content: Content,
        *,
        commands: bool = True,
        budget: Budget | None = None,
        output: OutputSpec[OutputT] | None = None,
    ) -> AsyncIterator[Turn[OutputT]]:
        """As `prompt`, with events. The block begins once the prompt is sent.

        Leaving it early cancels the turn.
        """
        prompt = Prompt.checked(content, commands=commands, budget=budget, output=output)
        session = self._open()
        scheduler, provider = session.scheduler, session.record.provider
        seconds = provider.timeouts.unread
        queue = TurnQueue(
            session.limits.queued_events, seconds, lambda: scheduler.fail_behind(request, seconds)
        )
        work = partial(run_turn, prompt=prompt, sink=queue)
        request = self._manager.submit(session, Kind.TURN, work)
        async with TurnBlock(prompt, request, queue, scheduler) as turn:
            yield turn

    async def submit(
        self,
        content: Content,
        *,
        key: str | None = None,
        commands: bool = True,
        budget: Budget | None = None,
        output: OutputSpec[Any] | None = None,
    ) -> str:
        """Save a turn and return its id at once. It runs whether or not anyone waits for it.

        The same `key` gives the same turn, so a call whose reply was lost is safe to repeat.
        """
        prompt = Prompt.checked(content, commands=commands, budget=budget, output=output)
        key = None if key is None else check_id(key, "key")
        return await submit(self._manager, self._target, prompt, key)

    async def result(self, turn_id: str) -> Result:
        """Wait for a submitted turn's result, or raise its error. Giving up cancels nothing."""
        session = await self._manager.find(self._target)
        if check_id(turn_id, "turn_id") in session.turns and session.scheduler.is_inside(
            session.keys
        ):
            raise waits_for_itself()
        return await session.start_job(partial(session.turns.outcome, turn_id)).result()

    def follow(self, after: int = 0) -> AsyncIterator[Entry]:
        """The log's entries after number `after`, and then live ones until the session closes."""
        return Entries(self._manager.follow(self._target, after))

    async def answer(self, question_id: str, value: Answer) -> None:
        """Answer a question in the log: as a permission callback would, or with a form's values."""
        session = await self._manager.find(self._target)
        check_id(question_id, "question_id")

        async def here() -> None:
            if question_id not in session.questions:
                await session.record.refuse_if_live_elsewhere()
            session.questions.answer(question_id, value)

        sent = [question_id, value if isinstance(value, str | bool | None) else check_form(value)]
        has_text = not isinstance(value, str | bool | None)
        await session.start_job(
            partial(session.at_holder, "answer", sent, here, has_text=has_text)
        ).result()

    async def steer(self, content: Content) -> bool:
        """Add a message to the running turn. False if none runs: it never starts one."""
        manager, blocks = self._manager, to_blocks(content)
        called_back = manager.scheduler.is_called_back(manager.keys_of(self._target))
        steer = partial(steer_turn, blocks=blocks, called_back=called_back)
        return await (await self._run(Kind.STATUS, steer))()

    async def ask(
        self,
        content: Content,
        *,
        budget: Budget | None = None,
        output: OutputSpec[OutputT] | None = None,
    ) -> Result[OutputT]:
        """A question about the conversation, which does not join it or wait for a running turn.

        It runs on the session's model, in a process of its own, with nothing granted.
        """
        prompt = Prompt.checked(content, commands=False, budget=budget, output=output)
        return await (await self._run(Kind.STATUS, Aside.of)).ask(self._manager, prompt)

    async def cancel(self) -> None:
        """End the running turn, if there is one, and wait for that. Queued turns still run."""
        manager = self._manager
        called_back = manager.scheduler.is_called_back(manager.keys_of(self._target))
        await self._run(Kind.STATUS, partial(cancel_turn, wait=not called_back))

    def events(self) -> AsyncIterator[Event]:
        """What happens between turns, until the session is closed. Each event is given once."""
        return self._open().feed

    async def start(self) -> None:
        """Start the provider and apply the choices now, so that the first prompt need not."""
        await self._run(Kind.BARRIER, lambda session: session.runtime.warm_up())

    async def suspend(self) -> None:
        """End the process, after the turns already asked for. The next prompt resumes."""

        async def suspend(session: OpenSession) -> None:
            if not session.record.held:
                with session.scheduler.held_up():  # by the holder's turns
                    await session.at_holder(
                        "suspend", None, session.record.refuse_if_live_elsewhere
                    )
            await session.runtime.stop()

        await self._run(Kind.BARRIER, suspend)

    async def close(self) -> None:
        """End any turn, the process and this object. The record stays."""
        await self._manager.close(self._target, interrupt=True)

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
        tools: Tools | None = None,
    ) -> "Session":
        """A new session with this one's conversation and choices, and nothing else of it.

        Choices do not carry over to a different agent.
        """
        return await self._manager.fork(
            self._target,
            check_name(name),
            RequestedChange.checked(model, config_options),
            None if provider is None else self._manager.providers.get(provider),
            Callbacks(permissions, on_change, on_elicitation, check_tools(tools)),
        )

    async def _run(self, kind: Kind, work: Callable[[OpenSession], Awaitable[T]]) -> T:
        return await self._manager.submit(self._target, kind, work).result()

    def _check_open(self) -> None:
        """Ahead of the arguments' checks."""
        if isinstance(self._target, OpenSession):
            self._target.check_open()

    def _open(self) -> OpenSession:
        assert isinstance(self._target, OpenSession), "by key, only coroutines may be called"
        return self._target


def state_of(session: Session) -> OpenSession:
    """For the other faces."""
    return session._open()  # noqa: SLF001

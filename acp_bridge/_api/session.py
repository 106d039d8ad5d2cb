"""`Session`: the choices that someone made, and a disposable process that carries them out."""

from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from acp_bridge._api.turn import Turn, TurnBlock
from acp_bridge._model.budget import Budget
from acp_bridge._model.content import Content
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
from acp_bridge._runner.change import KEEP, Keep, Options
from acp_bridge._service.lifecycle import Hooks
from acp_bridge._service.methods import call_to, dispatch
from acp_bridge._service.sessions import Sessions
from acp_bridge._session.arguments import Callbacks, OnChange
from acp_bridge._session.feed import TurnQueue
from acp_bridge._session.follow import Entries, Follower
from acp_bridge._session.log.questions import Answer
from acp_bridge._session.prompt import Prompt
from acp_bridge._session.state import OpenSession
from acp_bridge._session.turn import run_turn
from acp_bridge._session.typed_output import OutputSpec
from acp_bridge._tools.function import Tools, check_tools
from acp_bridge.entries import Entry, PastTurn, Rewound
from acp_bridge.events import Event

T = TypeVar("T")


class Session:
    """Made by `Bridge`. It may be used from any task on the bridge's event loop."""

    # Each public coroutine is a row of `_service/methods.py`, and also a JSON-RPC method.

    def __init__(self, sessions: Sessions, state: OpenSession) -> None:
        self._sessions = sessions
        self._state = state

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
        return self._state.runtime.agent_info

    @property
    def usage(self) -> Usage:
        """The tokens and cost of all its turns and side questions, and the latest context."""
        return self._state.record.usage

    @property
    def has_live_session(self) -> bool:
        """Whether a process is running and holds this session. Starts nothing, never blocks."""
        return self._state.runtime.live is not None

    @property
    def sandbox(self) -> Confinement | None:
        """The back end and paths that hold the live process. None without one, or a sandbox."""
        return self._state.runtime.confinement

    def snapshot(self) -> Snapshot:
        """The record, to keep elsewhere and give to `Bridge.restore_session`."""
        return self._state.record.snapshot

    async def transcript(self) -> list[Message]:
        """The text of the conversation, across providers, with the keys that we passed masked."""
        return await self._call("transcript")

    async def history(
        self, *, limit: int | None = None, after: str | None = None
    ) -> list[PastTurn]:
        """The turns that have ended, oldest first, with the keys that we passed masked.

        Starts nothing. To page through them, give a `limit`, and then the id of the last one seen
        as `after`.
        """
        return await self._call("history", limit=limit, after=after)

    async def diff(self, turn_id: str) -> str:
        """What a turn changed in the session's directory, as a unified diff.

        The session must have been created with `checkpoints`.
        """
        return await self._call("diff", turn_id=turn_id)

    async def rewind(
        self, turn_id: str | None, files: bool = False, force: bool = False
    ) -> Rewound:
        """Make that turn the last, after the turns already asked for. None goes back to the start.

        The session keeps its id, name, choices and usage. With `files`, the paths that the undone
        turns changed are put back too. If one has been changed since, the call raises
        `files_changed` and changes nothing, unless `force` is given.
        """
        return await self._call("rewind", turn_id=turn_id, files=files, force=force)

    async def export(self) -> bytes:
        """The record, the history and the provider's files, for `Bridge.import_session`.

        It waits for the turns already asked for. The keys that we passed are masked.
        """
        return await self._call("export")

    async def offered(self) -> Offered:
        """The provider's models and options. Starts it only if none were ever seen."""
        return await self._call("offered")

    async def memory_usage(self) -> int | None:
        """The resident bytes of the provider's whole process tree, or None if it is not live."""
        return await self._call("memory_usage")

    async def set_model(self, model: str | None) -> Change:
        """Choose the model. None stops enforcing one."""
        return await self._call("set_model", model=model)

    async def set_config_option(self, config_id: str, value: OptionValue | None) -> Change:
        """Choose an option, such as `effort` or `mode`. None stops enforcing it."""
        return await self._call("set_config_option", config_id=config_id, value=value)

    async def configure(
        self, *, model: str | Keep | None = KEEP, config_options: Options | None = None
    ) -> Change:
        """Change the model and options together: all of them, or none."""
        return await self._call("configure", model=model, config_options=config_options)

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
        return await self._call(
            "switch_provider",
            provider=provider,
            model=model,
            config_options=config_options,
            history=history,
        )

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
        return await self._call(
            "prompt", content=content, commands=commands, budget=budget, output=output
        )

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
        session = self._state
        scheduler, provider = session.scheduler, session.record.provider
        seconds = provider.timeouts.unread
        queue = TurnQueue(
            session.limits.queued_events, seconds, lambda: scheduler.fail_behind(request, seconds)
        )
        work = partial(run_turn, prompt=prompt, sink=queue)
        request = call_to(self._sessions, "prompt", session).place(work)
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
        return await self._call(
            "submit", content=content, key=key, commands=commands, budget=budget, output=output
        )

    async def result(self, turn_id: str) -> Result:
        """Wait for a submitted turn's result, or raise its error. Giving up cancels nothing."""
        return await self._call("result", turn_id=turn_id)

    def follow(self, after: int = 0) -> AsyncIterator[Entry]:
        """The log's entries after number `after`, and then live ones until the session closes."""
        return Entries(Follower(call_to(self._sessions, "follow", self._state).find, after))

    async def answer(self, question_id: str, value: Answer) -> None:
        """Answer a question in the log: as a permission callback would, or with a form's values."""
        await self._call("answer", question_id=question_id, value=value)

    async def steer(self, content: Content) -> bool:
        """Add a message to the running turn. False if none runs: it never starts one."""
        return await self._call("steer", content=content)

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
        return await self._call("ask", content=content, budget=budget, output=output)

    async def cancel(self) -> None:
        """End the running turn, if there is one, and wait for that. Queued turns still run."""
        await self._call("cancel")

    def events(self) -> AsyncIterator[Event]:
        """What happens between turns, until the session is closed. Each event is given once."""
        return self._state.feed

    async def start(self) -> None:
        """Start the provider and apply the choices now, so that the first prompt need not."""
        await self._call("start")

    async def suspend(self) -> None:
        """End the process, after the turns already asked for. The next prompt resumes."""
        await self._call("suspend")

    async def close(self) -> None:
        """End any turn, the process and this object. The record stays."""
        await self._call("close", interrupt=True)

    async def fork(
        self,
        *,
        at: str | None = None,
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

        With `at`, the id of a turn, that turn is the fork's last. Choices do not carry over to a
        different agent.
        """
        hooks = hooks_of(permissions, on_change, on_elicitation, tools)
        fork: OpenSession = await self._call(
            "fork",
            at=at,
            name=name,
            model=model,
            config_options=config_options,
            provider=provider,
            hooks=hooks,
        )
        return session_for(self._sessions, fork)

    def _call(self, method: str, /, **arguments: Any) -> Awaitable[T]:
        return dispatch(call_to(self._sessions, method, self._state), **arguments)


def session_for(sessions: Sessions, state: OpenSession) -> Session:
    """The one object that callers are given for an open session."""
    session: Session = state.public or Session(sessions, state)
    state.public = session
    return session


def hooks_of(
    permissions: Permissions | None,
    on_change: OnChange | None,
    on_elicitation: ElicitationCallback | None,
    tools: Tools | None,
) -> Hooks:
    return Hooks(Callbacks(permissions, on_change, on_elicitation, check_tools(tools)))

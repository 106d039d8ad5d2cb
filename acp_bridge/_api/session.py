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
    """The saved choices and history of one conversation, and its agent's process while live.

    Get one from a `Bridge`, and use it from any task on that bridge's event loop. It runs one turn
    at a time, and its calls take effect in the order in which you made them. The properties and
    `snapshot` never wait, and start nothing.

    Besides the errors that it names, a method may raise `invalid_argument` for a bad argument,
    `session_closed` once the session or its bridge is closed, and `store_failed`. A call that would
    wait for its own turn raises `session_busy`, as a `prompt` does from a callback or from inside
    an unfinished `stream` block.

    A session may be live in another host that shares the store. You can still read and fork it, and
    that host carries out `submit`, `steer`, `answer`, `cancel`, `suspend` and `rewind`. Any other
    call that needs the process, or changes the session, raises `session_busy`.
    """

    # Each public coroutine is a row of `_service/methods.py`, and also a JSON-RPC method.

    def __init__(self, sessions: Sessions, state: OpenSession) -> None:
        self._sessions = sessions
        self._state = state

    def __repr__(self) -> str:
        return f"<Session {self.id} on {self.provider!r}, model {self.model!r}>"

    @property
    def id(self) -> str:
        """The session's id, which never changes."""
        return self.snapshot().id

    @property
    def name(self) -> str | None:
        """The name that the session was given, or None."""
        return self.snapshot().name

    @property
    def provider(self) -> str:
        """The name of the session's provider."""
        return self.snapshot().provider

    @property
    def model(self) -> str | None:
        """The chosen model's id, or None if the choice is left to the agent.

        For the model that really ran, see `Result.model`.
        """
        return self.snapshot().model

    @property
    def config_options(self) -> dict[str, OptionValue]:
        """A copy of the chosen options, by id. The agent's own defaults are not in it."""
        return dict(self.snapshot().config_options)

    @property
    def agent(self) -> AgentInfo | None:
        """What the agent last said of itself, even to another host.

        It is None until the agent has started, and again after a switch or a rebind until the new
        one has.
        """
        return self._state.runtime.agent_info

    @property
    def usage(self) -> Usage:
        """The session's total tokens and cost, and the context size of its latest turn.

        It adds up turns and side questions, failed ones included, and what ran between turns, such
        as a sub-agent in the background. It is `incomplete` if any part is. Other hosts' turns are
        added at `open_session`, and at each turn here. An archive carries it and a snapshot does
        not, so a fork and a restored session start from nothing.
        """
        return self._state.record.usage

    @property
    def has_live_session(self) -> bool:
        """Whether a process of this bridge is running and holds the session."""
        return self._state.runtime.live is not None

    @property
    def sandbox(self) -> Confinement | None:
        """The sandbox that holds the live process. None if there is no process, or no sandbox."""
        return self._state.runtime.confinement

    def snapshot(self) -> Snapshot:
        """Return the session's record, without its history. It needs no `await`.

        Returns:
            A value that you can keep elsewhere, and give to `Bridge.restore_session`.
        """
        return self._state.record.snapshot

    async def transcript(self) -> list[Message]:
        """Return the text of each answered turn, on every agent that the session has had.

        The keys that the bridge passed to the agent are masked. Attachments are named and not kept,
        and thoughts are left out. For tool calls, see `history`.

        Returns:
            The prompts and answers, oldest first. With `keep_transcript=False` there are none.
        """
        return await self._call("transcript")

    async def history(
        self, *, limit: int | None = None, after: str | None = None
    ) -> list[PastTurn]:
        """List the turns that have ended, oldest first, without waiting for a running one.

        It starts nothing. A turn is there if its prompt was sent, whether by `prompt`, `stream` or
        `submit`. A side question is not. A fork inherits the history, and an archive carries it.
        `PastTurn` says what is kept of each turn.

        If a host is killed during a turn, that turn is kept as `turn_lost` if it was submitted or
        the session has checkpoints. Otherwise only the agent knows of it. A built-in agent forgets
        it if you rewind to the last turn before you start the session again.

        Args:
            limit: The most turns to return. None returns them all.
            after: For the next page, the id of the last turn that you have.

        Returns:
            The turns, each with its result or its error.

        Raises:
            BridgeError: `invalid_argument` if `after` names no turn of this session.
        """
        return await self._call("history", limit=limit, after=after)

    async def diff(self, turn_id: str) -> str:
        """Return what a turn changed in the folder. The session must have `checkpoints`.

        Args:
            turn_id: The turn's `Result.turn_id`, or its `PastTurn.id`.

        Returns:
            A unified diff in git's form. A binary file is only named, and bytes that are not UTF-8
            become U+FFFD.

        Raises:
            BridgeError: `invalid_argument` if there is no such turn. `unsupported` if the session
                has no checkpoints, or this machine has none of that turn.
        """
        return await self._call("diff", turn_id=turn_id)

    async def rewind(
        self, turn_id: str | None, files: bool = False, force: bool = False
    ) -> Rewound:
        """Go back to an earlier turn, so that the model no longer knows of the later ones.

        The undone turns leave the history and the transcript. The session keeps its id, name,
        provider, choices and usage. To keep the later turns as well, use `fork(at=...)`. A rewind
        waits for the turns already asked for, ends the process, and is saved in one transaction.
        One that is refused changes nothing, in the files or the conversation.

        The next start gives the agent its own conversation as it was then, with its tool results,
        even from before a compaction. The bridge copies that much of it and never cuts the
        original, so the undone turns stay in the agent's home until you purge the session.

        Where no copy can be made, the next turn is given the transcript, and has a
        `HistoryHandedOver` event. That is so on an agent that you added, for a turn that ran on
        another provider, and in the few other cases that the manual's "Agents compared" lists.

        Args:
            turn_id: The turn that is to be the last. None goes back to the start. For a
                conversation that was adopted, or restored without its transcript, the start is that
                moment.
            files: Whether to put back the paths that the undone turns changed, with their bytes and
                mode. It needs `checkpoints`. No other path is touched, nor any `.git`.
            force: Whether to put files back even if they have been changed since.

        Returns:
            What was undone. The same event is added to the log.

        Raises:
            BridgeError: `files_changed` if a later edit would be overwritten, with the paths in
                `data["paths"]`. `unsupported` if there is neither a conversation to copy nor a
                transcript, or if `files` needs a checkpoint that is not here. `invalid_argument` if
                there is no such turn.

        Example:
            ```python
            from acp_bridge.sync import Bridge

            with Bridge(persist=False) as bridge:
                session = bridge.create_session("fake", cwd=".")
                good = session.prompt("Propose a design")
                bad = session.prompt("Now make it worse")

                assert session.rewind(good.turn_id).undone == (bad.turn_id,)
                assert [turn.prompt for turn in session.history()] == ["Propose a design"]
            ```
        """
        return await self._call("rewind", turn_id=turn_id, files=files, force=force)

    async def export(self) -> bytes:
        """Pack the session and its agent's conversation into an archive, to import elsewhere.

        The archive has the record, the history, `usage` and the agent's files. It does not have the
        folder, the log or submitted turns. The keys that the bridge passed are masked, but all else
        that the model saw is there. The files of opencode, and of an agent that you added, do not
        travel, so their import goes on from the transcript.

        With `keep_transcript=False` the archive has only the record. Its import has the agent fork
        the conversation, which must still be in the home, with whatever has been added to it by
        then.

        It waits for the turns already asked for, and leaves a live process running. If the provider
        has `around_process` and the session is not live, the agent is started, since that hook may
        set its home. Claude writes down its running cost only as it exits, so after the export of a
        live claude session, the import's first turn has no `cost`.

        Returns:
            The bytes of a ZIP file, for `Bridge.import_session`.

        Raises:
            BridgeError: `limit_exceeded` if it is larger than `Limits.conversation_bytes`.
        """
        return await self._call("export")

    async def offered(self) -> Offered:
        """Return the models and options that the agent offers, as it last reported them.

        The offer is saved, so this starts the agent only if none was ever seen. Options depend on
        the model, so ask again once a change of model has been applied.

        Returns:
            The offer. Its `models` is a list of id strings, each of which `set_model` takes.

        Raises:
            BridgeError: The errors of `start`, if the agent must be started.

        Example:
            ```python
            from acp_bridge.sync import Bridge

            with Bridge(persist=False) as bridge:
                offered = bridge.create_session("fake", cwd=".").offered()
                assert offered.models == ["fake-small", "fake-large"]
                assert offered.option("effort").values == ["low", "high"]
            ```
        """
        return await self._call("offered")

    async def memory_usage(self) -> int | None:
        """Measure the memory that the agent takes.

        Returns:
            The resident bytes of its whole process tree, or None if the session is not live.
        """
        return await self._call("memory_usage")

    async def set_model(self, model: str | None) -> Change:
        """Choose the model for every prompt that has not been sent yet.

        `configure` says when a change takes effect, and what happens if it fails.

        Args:
            model: An id that the agent lists, or one that matches `Provider.unlisted_models`. The
                second kind is run verbatim, with a restart if the agent needs one. None clears the
                choice, and a live agent then keeps the model that it has.

        Returns:
            Whether the change was applied or deferred, and the choices after it.

        Raises:
            BridgeError: `unknown_model` for any other id, with the listed ones in
                `data["choices"]`. `unknown_option` if the model lacks one of your options.
                `not_applied` if the agent refuses it, or it does not read back.
        """
        return await self._call("set_model", model=model)

    async def set_config_option(self, config_id: str, value: OptionValue | None) -> Change:
        """Choose an option for every prompt that has not been sent yet.

        `configure` says when a change takes effect, and what happens if it fails.

        Args:
            config_id: The option's id. `model`, `effort` and `mode` work on every agent that has
                such a setting, whatever it calls it. `offered` lists the rest.
            value: A string, or a boolean for a switch. None clears the choice, and a live agent
                then keeps the value that it has. With no `mode` chosen, the bridge selects the one
                in which the agent asks before it writes.

        Returns:
            Whether the change was applied or deferred, and the choices after it.

        Raises:
            BridgeError: `unknown_option` if the agent has no such option or value, with those that
                it has in `data["choices"]`. `not_applied` if it refuses the value, or that does not
                read back. `forbidden` for a mode that does not ask, if the policy given is `"read"`
                or `"deny"`.
        """
        return await self._call("set_config_option", config_id=config_id, value=value)

    async def configure(
        self, *, model: str | Keep | None = KEEP, config_options: Options | None = None
    ) -> Change:
        """Change the model and options together: all of them, or none.

        Use it when the new model lacks an option that you chose for the old one. What a change does
        depends on the session:

        - If it is not live, the change is saved and nothing starts. The status is `deferred`.
        - If it is starting or in a turn, the change is checked against the agent's offer and saved.
          It is `deferred`, and holds for every prompt not yet sent, queued ones too.
        - If it is live and idle, the change is made on the agent, read back and then saved. The
          status is `applied`.

        If the agent refuses a live change, stalls or crashes, or the write fails, you get the
        error, and both the session and the agent are as before. When the bridge cannot tell what
        the agent now holds, it stops the process. A change that is cancelled rolls back, unless its
        write has begun.

        If the agent rejects a deferred choice, the next turn raises without sending its prompt, and
        the process is stopped. The bad value stays saved until you set another or None.

        Args:
            model: A model's id, or None to clear the choice. Leave it out to keep the choice.
            config_options: Values by option id. None clears an option, and those that you do not
                name stay as they are.

        Returns:
            Whether the change was applied or deferred, and the choices after it.

        Raises:
            BridgeError: `unknown_model`, `unknown_option`, `not_applied` or `forbidden`, as for
                `set_model` and `set_config_option`. `timeout` or `provider_crashed` if the agent
                fails during a live change.

        Example:
            ```python
            from acp_bridge.sync import Bridge

            with Bridge(persist=False) as bridge:
                session = bridge.create_session("fake", cwd=".")
                assert session.set_config_option("effort", "high").status == "deferred"

                session.start()
                change = session.configure(model="fake-large", config_options={"effort": None})
                assert (change.status, change.config_options) == ("applied", {})
            ```
        """
        return await self._call("configure", model=model, config_options=config_options)

    async def switch_provider(
        self,
        provider: str | Provider,
        *,
        model: str | None = None,
        config_options: Options | None = None,
        history: bool = True,
    ) -> Change:
        """Go on with another provider, or in a new conversation with the same one.

        It waits for the turns already asked for, and a change that you ask for meanwhile waits for
        the switch. On a live session the old process runs until the new one has started and taken
        its settings, so a failed switch costs nothing. Otherwise the switch is deferred. No model
        or option carries over unless you give it.

        To go on after `conversation_lost`, switch to the session's own `provider`, `model` and
        `config_options`.

        Args:
            provider: A provider's name, or a `Provider`.
            model: The model to choose on it.
            config_options: The options to choose on it.
            history: Whether to give the new agent the transcript, in front of its first prompt. If
                there is none to give, a notice says so.

        Returns:
            Whether the switch was applied or deferred, and the choices after it.

        Raises:
            BridgeError: `invalid_argument` for an unknown provider. On a live session, the errors
                of `start`.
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
        """Run one turn, after those already asked for, and return its result.

        If there is no process, it starts one and resumes the conversation. It then applies your
        choices and reads them back, and sends the prompt only if they hold. Cancelling the call
        ends the turn. After a failed turn the session is still usable.

        Args:
            content: A string, or a list of strings, `Image` and `Resource` values. An attachment
                that would not reach the model is `unsupported`, and nothing is sent.
            commands: Whether a prompt such as `/compact` is a command for the agent. Pass False for
                text that you did not write. The bridge then puts a zero-width space (U+200B) in
                front, and the transcript still has what was typed.
            budget: The most that the turn may use.
            output: What the answer must fit, to be returned as `Result.output`. It is a type that
                pydantic reads from JSON, such as a model, a dataclass or `list[Finding]`. It may
                also be a `TypeAdapter`, which keeps the static type of a union, or a JSON Schema as
                a dict, which gives the parsed JSON.

        Returns:
            The turn's text, tool calls, model and usage. A turn that `cancel` ends has a result
            too, whose `stop_reason` is `cancelled`.

        Raises:
            BridgeError: The errors of `start`, before the prompt is sent. Then `rate_limited`,
                `auth_required`, `provider_error`, `provider_crashed`, `timeout`, `model_refused`,
                `budget_exceeded` or `invalid_output`. Its `prompt_sent` says whether the agent may
                have acted, and its `partial` has what the turn had produced.

        Typed output:
            The schema is added to the prompt, and the turn's last message is parsed. That may be
            bare JSON or a code fence. Of several fences, the last that holds JSON counts. If it
            does not fit, the model is told why and asked once more. A second miss is
            `invalid_output`, with the text in `partial`.

            That repair is part of the turn. It has the same process, choices and budget, and a
            `Timeouts.turn` of its own. The result then has a notice, and the text and usage of both
            answers.

            In a JSON Schema, `format` is not checked. Each `$ref` must lie within the schema, and
            not lead back to itself for the same value. A slash command takes no `output`.

        Slash commands:
            A command that would write the agent's login or settings, such as `/logout`, is sent as
            text, with a notice. So is one that would write files unasked, unless the policy is
            `"write"` or `"all"`. One that clears the conversation ends the process, and nothing
            from before it is resumed or handed over, though `transcript` keeps it all.

            A command is sent alone, so a system prompt or a transcript that is owed goes with the
            next ordinary prompt. After a command every choice is set again, so use `set_model` and
            not `/model`. On an agent that you added, the commands are those that it lists. The
            bridge knows only `/clear`, `/login` and `/logout` by name there, and `Traits.commands`
            can class the others.

        Attachments that the API refuses:
            Agents send a failed prompt again with every later one. So when the model's API refuses
            a prompt that has an image or other bytes, and names no other cause, the next prompt
            starts a new conversation from the transcript. The error says so. A session that has
            history and no transcript keeps its conversation.

        Example:
            The fake agent repeats what it is told, which is no JSON, so this shows the error too.

            ```python
            from acp_bridge import BridgeError, Resource
            from acp_bridge.sync import Bridge

            with Bridge(persist=False) as bridge:
                session = bridge.create_session("fake", cwd=".")
                notes = Resource(uri="file:///notes.md", text="Keep it short.")
                print(session.prompt(["Explain this repo", notes]).answer)

                try:
                    print(session.prompt("List three primes", output=list[int]).output)
                except BridgeError as error:
                    assert error.kind == "invalid_output"
                    print(error.partial.answer)
            ```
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
        """Run one turn as `prompt` does, and give its events as they happen.

        Use it as `async with session.stream(...) as turn`, or with a plain `with` in the blocking
        API. The block begins once the prompt is sent. Leaving it before the events have ended
        cancels the turn.

        Until then, a call from the block that would wait for this turn, such as `prompt` or `fork`
        on the same session, raises `session_busy`. You can `steer`, `ask`, `submit`, `cancel` and
        change choices there.

        Args:
            content: A string, or a list of strings, `Image` and `Resource` values.
            commands: False sends a slash command as plain text. See `prompt`.
            budget: The most that the turn may use.
            output: A type or a JSON Schema that the answer must fit. See `prompt`.

        Returns:
            A context manager that gives the `Turn`. Iterate over that, and then read its `result`.

        Raises:
            BridgeError: The errors of `prompt`. Entering the block raises one from before the
                prompt was sent. A later one is raised after the last event, or else on leaving the
                block.

        Example:
            ```python
            import asyncio

            from acp_bridge import Bridge, events


            async def main():
                async with Bridge(persist=False) as bridge:
                    session = await bridge.create_session("fake", cwd=".")
                    async with session.stream("Hello") as turn:
                        async for event in turn:
                            if isinstance(event, events.Text) and not event.parent_id:
                                print(event.text, end="")
                    assert turn.result.stop_reason == "end_turn"


            asyncio.run(main())
            ```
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

        The turn takes its place after those already asked for, and `cancel` ends it like any other.
        Its events, questions and outcome go to the log, which `follow` reads.

        If the session or its bridge is closed first, the turn ends as `session_closed`. If the host
        dies, it ends as `turn_lost`. No host runs it again by itself, but one whose prompt was
        never sent runs if you submit it again under its key.

        Args:
            content: A string, or a list of strings, `Image` and `Resource` values.
            key: A name of your choice for this request, within this session. A repeated call with
                the same key gives the first call's turn, so use one wherever a reply can be lost.
                Only `content` must be the same: the other arguments are not compared.
            commands: False sends a slash command as plain text. See `prompt`.
            budget: The most that the turn may use.
            output: A type or a JSON Schema that the answer must fit. See `prompt`.

        Returns:
            The turn's id, for `result`.

        Raises:
            BridgeError: `invalid_argument` if the key was used with other content. A retryable
                `limit_exceeded` if 1,000 of the session's submitted turns are unfinished, or the
                whole bridge's hold 256 MiB of prompts. The turn's own errors come from `result`.

        Example:
            ```python
            from acp_bridge.sync import Bridge

            with Bridge(persist=False) as bridge:
                session = bridge.create_session("fake", cwd=".")
                turn_id = session.submit("Hello", key="request-17")
                assert session.submit("Hello", key="request-17") == turn_id

                for entry in session.follow():
                    print(entry.seq, entry.event.kind)
                    if entry.event.kind == "turn_ended":
                        break
                assert session.result(turn_id).text == "fake-small heard: Hello"
            ```
        """
        return await self._call(
            "submit", content=content, key=key, commands=commands, budget=budget, output=output
        )

    async def result(self, turn_id: str) -> Result:
        """Wait for a submitted turn, and return its result or raise its error.

        You can call it any number of times, from any host, until the session is deleted. Giving up
        the wait cancels nothing.

        Args:
            turn_id: What `submit` returned.

        Returns:
            The result as the store has it. So the keys that the bridge passed are masked, and
            `output` is the JSON data that the model wrote, even if a type checked it.

        Raises:
            BridgeError: The turn's own error, as for `prompt`. An exception from a callback of
                yours is logged, and reads as `provider_error`. `turn_lost` if the turn's host died,
                or if with `keep_transcript=False` the outcome has left that host's memory.
                `invalid_argument` if no such turn was submitted.
        """
        return await self._call("result", turn_id=turn_id)

    def follow(self, after: int = 0) -> AsyncIterator[Entry]:
        """Iterate over the log: its saved entries, and then live ones until the session is closed.

        The log has the events, questions and outcomes of submitted turns, and rewinds. The events
        of `prompt` and `stream` are not in it, though their questions under `"ask"` are. Any number
        of readers may follow it, on any host. A reader sees an entry only once it is saved, and a
        slow reader holds nobody back.

        Args:
            after: The `seq` of the last entry that you have handled. 0 starts from the first.

        Returns:
            An iterator of `Entry` values, for `async for`.

        Raises:
            BridgeError: `limit_exceeded` if those entries are no longer kept, with the number to go
                on from in `data["after"]`. That happens past `Limits.log_bytes`, and when a restore
                or an import has replaced the session. `invalid_argument` if the log has not reached
                `after`.
        """
        return Entries(Follower(call_to(self._sessions, "follow", self._state).find, after))

    async def answer(self, question_id: str, value: Answer) -> None:
        """Answer a `Question` in the log, for which the agent is waiting.

        Under `permissions="ask"` each permission request becomes such a question. One that nobody
        answers within `Timeouts.question` is refused.

        Args:
            question_id: The question's `question_id`.
            value: For a tool call, True to allow it once, False to refuse it, or the id or kind of
                one of the question's `options`. For a form, its values as a dict, or None to
                decline.

        Raises:
            BridgeError: `invalid_argument` if the question is no longer open, or if the value does
                not fit it. In the second case it stays open.
        """
        await self._call("answer", question_id=question_id, value=value)

    async def steer(self, content: Content) -> bool:
        """Add a message to the turn that is running. It never starts a turn or a process.

        Codex can be steered, and claude from 0.65. If the turn is still starting, the call waits
        for its prompt to be sent. The agent decides when the model reads the message, so a turn
        that is cancelled first may lose it. The message is in the transcript, after the prompt, and
        not in the log.

        Args:
            content: The message, in any form that `prompt` takes. It is never a slash command.

        Returns:
            True once the agent has taken the message. False if no turn is running, or it ends
            first: send the message with `prompt` then.

        Raises:
            BridgeError: `unsupported` if the agent cannot be steered, and then the turn goes on.
                `timeout` if it takes longer than `Timeouts.call` to answer. `forbidden` if the turn
                runs in another host, under a policy that grants more than yours.
        """
        return await self._call("steer", content=content)

    async def ask(
        self,
        content: Content,
        *,
        budget: Budget | None = None,
        output: OutputSpec[OutputT] | None = None,
    ) -> Result[OutputT]:
        """Put a side question about the conversation, without adding to it.

        It does not wait for a running turn, and knows that turn's prompt and its text so far. It
        runs on the session's model and options, in a new process that ends with it and may pass
        `max_live`. One session's questions run one at a time, and count in its `usage`.

        Nothing is granted. The question has `permissions="deny"`, a mode that asks, and neither the
        session's tools nor the provider's `mcp_servers`. As under any policy, what the agent's own
        settings allow still runs.

        The question sees a fork of the conversation, with its tool calls, which is afterwards
        deleted from the agent's home. During the first turn, and on an added agent that cannot
        fork, it sees the transcript.

        Args:
            content: The question, in any form that `prompt` takes. It is never a slash command.
            budget: The most that the question may use.
            output: A type or a JSON Schema that the answer must fit. See `prompt`.

        Returns:
            The answer, as the result of a turn that is in no history.

        Raises:
            BridgeError: The errors of `prompt`. `unsupported` if there is neither a fork nor a
                transcript. `session_busy` if the session is live in another host.

        Example:
            ```python
            from acp_bridge.sync import Bridge

            with Bridge(persist=False) as bridge:
                session = bridge.create_session("fake", cwd=".")
                session.prompt("Port the parser to Rust")
                print(session.ask("What is the task, in five words?").answer)
                assert len(session.history()) == 1
            ```
        """
        return await self._call("ask", content=content, budget=budget, output=output)

    async def cancel(self) -> None:
        """End the oldest unfinished turn, even one that is still starting, and wait for that.

        The turn's caller gets a result whose `stop_reason` is `cancelled`. Later turns still run,
        and with no turn this does nothing. An agent that does not stop within `Timeouts.cancel` has
        its process ended. Called from the turn's own callback, it does not wait.
        """
        await self._call("cancel")

    def events(self) -> AsyncIterator[Event]:
        """Iterate over the events that belong to no turn, until the session is closed.

        These are such things as the notices of a `start` or a suspend, the agent's list of
        commands, and the work of a sub-agent in the background. Each event is given once, so have
        one reader. The agent is never held back for these: the oldest are dropped.

        Returns:
            An iterator of events, for `async for`.

        Raises:
            BridgeError: `limit_exceeded` if unread events were dropped, past `Limits.queued_events`
                or `Limits.queued_bytes`. Call it again for the rest.
        """
        return self._state.feed

    async def start(self) -> None:
        """Start the agent and apply the choices now, so that the next prompt need not.

        A new process resumes the agent's own conversation, and none of its replay appears as
        output. Where the bridge knows that a resume would lose part of the conversation, it hands
        the transcript to a new one. With no transcript it resumes all the same, and gives the
        system prompt again. A notice says which.

        Each start judges the folder anew. The notice of a file that is kept out is in the next
        turn, and after this call also in `events`. Where the agent will not read the folder's
        instruction files itself, they go in front of the first prompt, and again after a start that
        finds them changed.

        Raises:
            BridgeError: `provider_not_installed`, `auth_required`, `provider_crashed` or `timeout`
                if the agent cannot start. `unknown_model`, `unknown_option` or `not_applied` if a
                choice cannot be applied. `unsupported` if the agent or the sandbox cannot do what
                the session needs. `conversation_lost` if the agent no longer has the conversation.
                `session_busy` if the session is live in another host.
        """
        await self._call("start")

    async def suspend(self) -> None:
        """End the agent's process, after the turns already asked for.

        The next prompt resumes the conversation on the same choices. Background jobs end with the
        process. If another host has the session live, that host lets it go.

        Raises:
            BridgeError: `session_busy` if that host does not take the call in time.
        """
        await self._call("suspend")

    async def close(self) -> None:
        """End any turn, the process and this object now.

        Unfinished and later calls raise `session_closed`. The session stays in the store, and
        `Bridge.open_session` opens it again. Closing it twice does no harm.
        """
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
        """Make a new session with this one's conversation and choices.

        It waits for the turns already asked for. From then on the two sessions have only their
        directories in common. The fork inherits the history, but no policy, callback or tool, and
        its `usage` starts from nothing.

        If there is a conversation to copy, the fork's process starts at once, so that the agent
        makes its copy before the source moves on. A source that is live in another host is copied
        as it is, even in the middle of a turn. Where the agent cannot make a copy, the fork is
        given the transcript.

        Args:
            at: The id of the turn that is to be the fork's last. None takes them all.
            name: A name for the fork.
            model: A model for the fork, or None for no choice. Leave it out to keep this session's.
            config_options: Options to change in the fork, as in `configure`.
            provider: Another provider for the fork. If it runs a different agent, no model or
                option carries over.
            permissions: The policy, or a callback. See `Bridge.create_session` for this and the
                next three.
            on_change: A callback that is given each new `Snapshot`.
            on_elicitation: A callback that fills in the forms which the agent asks for.
            tools: Functions of yours that the agent may call.

        Returns:
            The new session.

        Raises:
            BridgeError: `session_exists` if the name is taken. `invalid_argument` if `at` names no
                turn. `unsupported` if the fork needs a transcript and there is none. The errors of
                `start`, and then no fork is left.

        Example:
            ```python
            from acp_bridge.sync import Bridge

            with Bridge(persist=False) as bridge:
                session = bridge.create_session("fake", cwd=".")
                session.prompt("Propose a design")

                second_opinion = session.fork(model="fake-large")
                assert second_opinion.prompt("What is wrong with it?").model == "fake-large"
                assert (len(session.history()), len(second_opinion.history())) == (1, 2)
            ```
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

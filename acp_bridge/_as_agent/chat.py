"""One session as a client sees it: its turns, its questions, and what happens between them."""

import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import anyio
from anyio.abc import TaskGroup
from pydantic.alias_generators import to_camel

from acp_bridge import events
from acp_bridge._api.session import Session
from acp_bridge._api.turn import Turn, next_waiting
from acp_bridge._as_agent import rewind
from acp_bridge._as_agent.catalogue import Catalogue
from acp_bridge._as_agent.choices import Choices
from acp_bridge._as_agent.client import Client
from acp_bridge._as_agent.updates import Updates
from acp_bridge._model.content import Part
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.types import Elicitation, OptionValue, PermissionRequest, Result
from acp_bridge._model.values import dig

logger = logging.getLogger("acp_bridge")

_STOP_REASONS = ("end_turn", "max_tokens", "max_turn_requests", "refusal", "cancelled")
_ANSWER_KINDS = ("allow_once", "allow_always", "reject_once", "reject_always")
_TURNS_AT_ONCE = 50


@dataclass(eq=False)
class _Prompt:
    waiting: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    """Covers the wait for its place. From then on it is the session that cancels it."""
    ended: anyio.Event = field(default_factory=anyio.Event)

    @property
    def is_cancelled(self) -> bool:
        return self.waiting.cancel_called


@dataclass
class _ModeChange:
    """A mode that the agent goes into during a turn is undone, unless the user approved it."""

    is_approved: bool = False
    """Whether the next change is, as when a plan has just been accepted."""
    mode: OptionValue | None = None
    is_overruled: bool = False
    """Whether the user has chosen a mode or another provider meanwhile."""


class Chat:
    """Owns the order of a client's calls to one session, and the pickers that it was last sent."""

    def __init__(
        self, session: Session, choices: Choices, catalogue: Catalogue, client: Client
    ) -> None:
        self.session = session
        self.choices = choices
        self._catalogue = catalogue
        self._client = client
        self._updates = Updates(client, session.id)
        # A choice may have to look its model up, and a prompt that was sent after it must not pass.
        self._arrivals = anyio.Lock(fast_acquire=True)
        self._one_turn = anyio.Lock(fast_acquire=True)
        self._prompts: list[_Prompt] = []
        """Those that have no reply yet."""
        self._turn: Turn | None = None
        self._is_forwarding = False
        self._shown: list[dict[str, Any]] = []
        self._commands_of = ""
        """The provider whose commands the client has."""
        self._told_problems: set[str] = set()
        self._mode_change = _ModeChange()

    def config_options(self) -> list[dict[str, Any]]:
        """For a reply."""
        self._shown = self.choices.shown(takes_booleans=self._client.takes_booleans)
        return self._shown

    def announce(self) -> None:
        """Send the pickers and the commands, if they are no longer those that the client has."""
        before = self._shown
        options = self.config_options()
        if options != before:
            self._updates.send("config_option_update", configOptions=options)
        commands = self._catalogue.listing(self.session.provider).commands
        if self._commands_of != self.session.provider:
            self._send_commands(commands)

    def begin(self, tasks: TaskGroup) -> None:
        """Call it last before the reply that opens the session. Its updates then follow that."""

        async def announce() -> None:
            self.announce()

        self._commands_of = ""
        tasks.start_soon(announce)
        if not self._is_forwarding:
            self._is_forwarding = True
            tasks.start_soon(self._forward_between_turns)

    async def replay(self) -> None:
        self._updates = Updates(self._client, self.session.id)  # The client starts anew.
        after = None
        while turns := await self.session.history(limit=_TURNS_AT_ONCE, after=after):
            for turn in turns:
                self._updates.replay(turn)
                await self._client.outbox.room()
            after = turns[-1].id
        self._updates.usage(self.session.usage)

    async def choose(self, config_id: str, value: OptionValue) -> list[dict[str, Any]]:
        async with self._arrivals:
            is_switch = not str(value).startswith(f"{self.session.provider}:")
            if config_id == "mode" or (config_id == "model" and is_switch):
                self._mode_change.is_overruled = True
            try:
                await self.choices.read_again()
                await self.choices.choose(config_id, value)
            except BridgeError:
                self.announce()
                raise
            options = self.config_options()
            self.announce()
        return options

    async def prompt(self, parts: Sequence[Part]) -> dict[str, Any]:
        prompt = _Prompt()
        self._prompts.append(prompt)
        async with AsyncExitStack() as until_ended, AsyncExitStack() as until_sent:
            until_ended.callback(self._prompts.remove, prompt)
            until_ended.callback(prompt.ended.set)
            with prompt.waiting:
                await until_sent.enter_async_context(self._arrivals)
                await until_ended.enter_async_context(self._one_turn)
                await self._check_pickers_are_true()
            if prompt.is_cancelled:
                return {"stopReason": "cancelled"}
            self._mode_change = _ModeChange()
            until_ended.push_async_exit(self._after_turn)
            arguments = rewind.rewind_arguments(parts)
            if arguments is not None:
                self._updates.say(await rewind.rewind(self.session, arguments))
                return {"stopReason": "end_turn"}
            self._tell_of_problems()
            turn = self._turn = await until_ended.enter_async_context(self.session.stream(parts))
            await until_sent.aclose()
            outbox = self._client.outbox
            async for event in turn:
                self._take(event)
                while outbox.is_full() and not prompt.is_cancelled:
                    await outbox.drained.wait()
            return self._reply(turn.result)

    async def cancel(self) -> None:
        """End the running turn and those that wait behind it. They have ended when this returns."""
        if not self._prompts:
            return
        for prompt in self._prompts:
            prompt.waiting.cancel()
        self._client.outbox.drained.wake()
        ended = [prompt.ended for prompt in self._prompts]
        try:
            await self.session.cancel()
        except BridgeError as error:  # Another host has the session, and the prompt says so.
            logger.info("Nothing was cancelled: %s", error)
        for event in ended:
            await event.wait()

    async def fork(self, callbacks: dict[str, Any]) -> Session:
        async with self._arrivals:
            return await self.session.fork(**callbacks)

    async def wait_for_earlier_calls(self) -> None:
        async with self._arrivals:
            pass

    async def ask_permission(self, request: PermissionRequest) -> str | bool:
        self._catch_up()
        options = [option for option in request.options if option.kind in _ANSWER_KINDS]
        question = {
            "sessionId": self.session.id,
            "toolCall": self._updates.tool_call(request.tool_call),
            "options": [{"optionId": o.id, "name": o.name, "kind": o.kind} for o in options],
        }
        outcome = dig(
            await self._client.requests.ask("session/request_permission", question), "outcome"
        )
        for option in options:
            if (dig(outcome, "outcome"), dig(outcome, "optionId")) == ("selected", option.id):
                if option.kind.startswith("allow") and request.tool_call.tool_kind == "switch_mode":
                    self._mode_change.is_approved = True
                return option.id
        return False

    async def ask_form(self, form: Elicitation) -> dict[str, Any] | None:
        self._catch_up()
        question = {
            "sessionId": self.session.id,
            "mode": "form",
            "message": form.message,
            "requestedSchema": form.requested_schema,
        }
        answer = await self._client.requests.ask("elicitation/create", question)
        values = dig(answer, "content") or {}
        return values if dig(answer, "action") == "accept" and isinstance(values, dict) else None

    async def _check_pickers_are_true(self) -> None:
        """A prompt must not run on a model, or in a mode, that its sender has not seen."""
        if await self.choices.read_again():
            self.announce()
            raise BridgeError(
                "session_busy",
                "Another program has changed this session's choices, which the picker now shows. "
                "The prompt was not sent. Send it again to run it with those.",
            )

    def _catch_up(self) -> None:
        """Send the events that came before a question, which is asked from another task."""
        if self._turn:
            take = next_waiting(self._turn)
            with suppress(IndexError):
                while True:
                    self._take(take())

    def _take(self, event: events.Event) -> None:
        if isinstance(event, events.Commands):
            self._send_commands(event.commands)
        elif isinstance(event, events.OptionsChanged):
            change = self._mode_change
            for config_id, value in event.values.items():
                if change.is_approved and self.choices.is_mode(config_id):
                    change.is_approved, change.mode = False, value
        else:
            self._updates.event(event)

    def _send_commands(self, commands: Sequence[events.Command]) -> None:
        self._commands_of = self.session.provider
        others = [command for command in commands if command.name != rewind.COMMAND.name]
        self._updates.commands([rewind.COMMAND, *others])

    def _tell_of_problems(self) -> None:
        for name, problem in self._catalogue.problems.items():
            if name not in self._told_problems:
                self._told_problems.add(name)
                self._updates.notice("warning", f"{name} is left out of the picker.", str(problem))

    def _reply(self, result: Result) -> dict[str, Any]:
        reason, usage = result.stop_reason, result.usage
        if reason not in _STOP_REASONS:
            self._updates.notice("warning", f"The provider stopped with {quote(reason)}.")
            reason = "end_turn"
        ran = {"model": result.model, "modelEvidence": result.model_evidence}
        reply: dict[str, Any] = {"stopReason": reason, "_meta": {"acp-bridge": ran}}
        if None not in (usage.total_tokens, usage.input_tokens, usage.output_tokens):
            counts = [(name, count) for name, count in usage if name.endswith("_tokens")]
            reply["usage"] = {to_camel(name): count for name, count in counts}
        return reply

    async def _after_turn(self, kind: object, failure: BaseException | None, trace: object) -> None:
        self._turn, change = None, self._mode_change
        self._catalogue.learn_from_turn(self.session.provider, failure)
        self._updates.end_turn()
        try:
            if change.mode is not None and not change.is_overruled:
                await self.session.set_config_option("mode", change.mode)
            await self.choices.refresh()
        except BridgeError as error:  # It must not take the place of the turn's own outcome.
            if error.kind != "session_closed":
                self._updates.notice("warning", str(error))
        self._updates.usage(self.session.usage)
        self._updates.session_info(self.session.snapshot())
        self.announce()

    async def _forward_between_turns(self) -> None:
        while True:
            try:
                async for event in self.session.events():
                    self._take(event)
                    await self._client.outbox.room()
                return
            except BridgeError:
                self._updates.notice("warning", "Events were dropped, since too many were unread.")

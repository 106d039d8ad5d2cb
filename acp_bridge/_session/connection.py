"""A running process that holds a session. There is no half-made one."""

import logging
from dataclasses import dataclass, field

import anyio

from acp_bridge._acp.agent import Agent
from acp_bridge._acp.failures import INVALID_PARAMS, METHOD_NOT_FOUND, cause_of, session_is_gone
from acp_bridge._errors import BridgeError, quote
from acp_bridge._providers.provider import Provider
from acp_bridge._session.history import conversation_lost
from acp_bridge._session.planner import Planner, Relaunch, Step
from acp_bridge._session.process import Process
from acp_bridge._store.record import Conversation, Snapshot
from acp_bridge._store.tables import Stored
from acp_bridge._types import Offered, OptionValue

logger = logging.getLogger("acp_bridge")


@dataclass
class Connection:
    process: Process
    provider: Provider
    planner: Planner
    agent: Agent
    conversation: Conversation
    has_system_prompt: bool
    launched_on: str | None
    """The model named at launch, until another is set."""
    resumed: bool
    """Whether the session is one that the provider claims to have found, and has yet to use."""
    cost: float | None
    """The provider's running total before the next turn, if that is known."""
    settle_seconds: float = 0
    """How long it must be quiet before the next prompt, so that nothing old joins that turn."""
    _maybe_set: str | None = None
    _brought_to: Snapshot | None = None
    _done: dict[str, OptionValue] = field(default_factory=dict)

    @property
    def alive(self) -> bool:
        return self.process.alive

    @property
    def offered(self) -> Offered:
        return self.process.client.settings.offered

    def stamp(self, stored: Stored) -> Stored:
        """What is stored, brought up to date with this process's conversation and offer."""
        record = stored.record._with(
            provider_session_id=self.process.client.session_id,
            conversation=self.conversation,
            system_prompt_sent=self.has_system_prompt,
            has_history=stored.record.has_history or self.conversation != "new",
        )
        return Stored(record, self.offered, self._lasting_cost)

    def differs_from(self, stored: Stored) -> bool:
        """Whether `stamp` would change anything; asked twice a turn, so without the copy."""
        record = stored.record
        return (
            record.provider_session_id != self.process.client.session_id
            or record.conversation != self.conversation
            or record.system_prompt_sent != self.has_system_prompt
            or (stored.offered, stored.cost) != (self.offered, self._lasting_cost)
        )

    @property
    def _lasting_cost(self) -> float | None:
        return self.cost if self.planner.quirks.cost_survives_resume(self.agent) else None

    async def bring_to(self, record: Snapshot) -> bool:
        """Make the record's choices the provider's. False if that takes a new process."""
        tried: list[str] = []
        self._brought_to = None
        while step := self.planner.next_step(
            record.model, record.config_options, self.offered, self._done, self.launched_on
        ):
            if isinstance(step, Relaunch):
                return False
            tried.append(step.option.id)
            if tried.count(step.option.id) > 2:  # two choices that keep undoing each other
                raise self.planner.not_applied(step.option.id, step.value, step.option.current)
            await self._set(step)
        self._brought_to = record
        return True

    def is_on(self, record: Snapshot) -> bool:
        """Whether these are the choices that `bring_to` last applied."""
        last = self._brought_to
        return bool(
            last and (last.model, last.config_options) == (record.model, record.config_options)
        )

    async def restore(self, earlier: Offered) -> None:
        """Undo a change that failed part-way. If even that fails, the process ends."""
        model, maybe_set, self._maybe_set = earlier.option("model"), self._maybe_set, None
        try:
            for was in sorted(earlier.options, key=lambda option: option is not model):
                now = self.offered.option(was.id)
                if not self.alive or not now or was.current is None:
                    continue
                if was.current != now.current:
                    await self._set(Step(now, was.current))
                elif was.id == maybe_set:
                    await self._reassert(Step(now, was.current))
        except BridgeError as error:
            logger.info("Ending %s, which could not be rolled back: %s", self.provider.name, error)
            self.process.end()

    def distrust_model(self) -> None:
        """Have the choice set again before the next turn, whatever the provider reports."""
        self._done.clear()
        self.launched_on = None

    def explain(self, error: BridgeError) -> BridgeError:
        """A provider may answer a load with success, and only later say that it has nothing."""
        if self.resumed and session_is_gone(error):
            return conversation_lost(self.provider, error)
        return error

    async def _reassert(self, step: Step) -> None:
        try:
            await self._set(step)
        except BridgeError as error:
            if error.code is None:  # one that refuses both values has taken neither
                raise
        self._maybe_set = None

    async def _set(self, step: Step) -> None:
        option, value = step.option, step.value
        is_model = option is self.offered.option("model")
        seconds, name = self.provider.timeouts.call, self.provider.name
        try:
            with anyio.fail_after(seconds):
                await self.process.client.set(option, value)
        except BaseException as error:
            if isinstance(error, BridgeError) and error.code and not session_is_gone(error):
                if error.code not in (INVALID_PARAMS, METHOD_NOT_FOUND):
                    self._maybe_set = option.id  # it may have failed half-way
                raise self._refusal(step, error) from None
            self.process.end()  # it may yet take effect
            if isinstance(error, TimeoutError):
                raise BridgeError(
                    "timeout",
                    f"{name} did not set {quote(option.id)} within {seconds:g} s, and was stopped. "
                    "Try again, or raise Timeouts.call.",
                    retryable=True,
                ) from None
            if isinstance(error, BridgeError):
                raise self.explain(error) from None
            raise
        if is_model:
            self.distrust_model()  # options may have been reset with it
        found = (self.offered.option(option.id) or option).current
        if found != value:
            raise self.planner.not_applied(option.id, value, found)
        self._done[option.id] = value

    def _refusal(self, step: Step, error: BridgeError) -> BridgeError:
        if error.kind != "provider_error":
            return error
        hint = self.planner.quirks.mode_hint if step.option is self.offered.option("mode") else ""
        return BridgeError(
            "unsupported" if error.code == METHOD_NOT_FOUND else "not_applied",
            f"Could not set {quote(step.option.id)} to {quote(step.value)}. "
            f"{self.provider.name} said: {cause_of(error)}\n"
            f"{hint or 'Choose another value, or clear the choice with None.'}",
            code=error.code,
            data=error.data,
        )

"""A running process that holds a session. There is no half-made one."""

import logging
from dataclasses import dataclass, field

import anyio

from acp_bridge._acp.agent import Agent
from acp_bridge._acp.failures import INVALID_PARAMS, METHOD_NOT_FOUND, cause_of, session_is_gone
from acp_bridge._content import Block
from acp_bridge._errors import BridgeError, quote
from acp_bridge._providers.provider import Provider
from acp_bridge._providers.quirks import Setup
from acp_bridge._session import history
from acp_bridge._session.planner import Planner, Relaunch, Step
from acp_bridge._session.process import Process
from acp_bridge._store.record import Conversation, Snapshot
from acp_bridge._store.tables import Stored
from acp_bridge._types import Offered, OptionValue
from acp_bridge.events import Notice

logger = logging.getLogger("acp_bridge")


@dataclass
class Connection:
    process: Process
    provider: Provider
    planner: Planner
    agent: Agent
    conversation: Conversation
    has_system_prompt: bool
    native_system_prompt: bool
    """Whether it was given with the session, and so cannot be forgotten."""
    instructions_digest: str
    """Of the folder's instructions that the conversation has had."""
    launched_on: str | None
    """The model named at launch, until another is set."""
    resumed: bool
    """Whether the session is one that the provider claims to have found, and has yet to use."""
    cost: float | None
    """The provider's running total before the next turn, if that is known."""
    settle_seconds: float = 0
    """How long it must be quiet before the next prompt, so that nothing old joins that turn."""
    notices: list[Notice] = field(default_factory=list)
    """What the next turn must tell."""
    _settled: dict[str, OptionValue | None] = field(default_factory=dict)
    """The options' values as `bring_to` last left them."""
    _maybe_set: str | None = None
    _brought_to: Snapshot | None = None
    _done: dict[str, OptionValue] = field(default_factory=dict)

    @property
    def alive(self) -> bool:
        return self.process.alive

    @property
    def offered(self) -> Offered:
        return self.process.client.settings.offered

    @property
    def setup(self) -> Setup:
        return self.process.plan.setup

    def owed_instructions(self) -> list[Block]:
        """What must ride on the next prompt that is not a command."""
        blocks, instructions = [], self.setup.folder.instructions
        if self.provider.system_prompt and not self.has_system_prompt:
            blocks.append(history.system_prompt_block(self.provider.system_prompt))
        if instructions and history.digest(instructions) != self.instructions_digest:
            blocks.append(history.folder_block(instructions))
        return blocks

    def gave_instructions(self) -> None:
        self.has_system_prompt = bool(self.provider.system_prompt)
        self.instructions_digest = history.digest(self.setup.folder.instructions)

    def forgot_instructions(self) -> None:
        self.has_system_prompt, self.instructions_digest = self.native_system_prompt, ""

    def take_notices(self) -> list[Notice]:
        notices, self.notices = self.notices, []
        return notices

    def stamp(self, stored: Stored) -> Stored:
        """What is stored, brought up to date with this process's conversation and offer."""
        record = stored.record._with(
            provider_session_id=self.process.client.session_id,
            conversation=self.conversation,
            system_prompt_sent=self.has_system_prompt,
            instructions_digest=self.instructions_digest,
            cost_total=self._lasting_cost,
            has_history=stored.record.has_history or self.conversation != "new",
        )
        return Stored(record, self.offered)

    def differs_from(self, stored: Stored) -> bool:
        """Whether `stamp` would change anything; asked twice a turn, so without the copy."""
        record = stored.record
        return (
            record.provider_session_id != self.process.client.session_id
            or record.conversation != self.conversation
            or record.system_prompt_sent != self.has_system_prompt
            or record.instructions_digest != self.instructions_digest
            or (stored.offered, record.cost_total) != (self.offered, self._lasting_cost)
        )

    @property
    def _lasting_cost(self) -> float | None:
        return self.cost if self.planner.quirks.cost_survives_resume(self.agent) else None

    async def bring_to(self, record: Snapshot) -> bool:
        """Make the record's choices the provider's. False if that takes a new process."""
        tried: list[str] = []
        self._brought_to, before = None, self.offered
        at_launch = self.planner.quirks.launch_options
        if at_launch(record.config_options) != at_launch(self.setup.options):
            return False
        while step := self.planner.next_step(
            record.model, record.config_options, self.offered, self._done, self.launched_on
        ):
            if isinstance(step, Relaunch) or self._takes_a_launch(step, record):
                return False
            tried.append(step.option.id)
            if tried.count(step.option.id) > 2:  # two choices that keep undoing each other
                raise self.planner.not_applied(step.option.id, step.value, step.option.current)
            await self._set(step)
            if tried.count(step.option.id) == 1:
                self._tell_if_set_again(step, before)
        self._brought_to = record
        self._settled = {option.id: option.current for option in self.offered.options}
        return True

    def _only_at_launch(self, step: Step) -> bool:
        return self.planner.quirks.only_at_launch(self.agent, step.option.id, step.value)

    def _takes_a_launch(self, step: Step, record: Snapshot) -> bool:
        """Never for a process that has just been launched with these options: it has failed."""
        had_its_chance = not self._settled and self.setup.options == record.config_options
        unmet = step.option.current != step.value
        return unmet and not had_its_chance and self._only_at_launch(step)

    def _tell_if_set_again(self, step: Step, before: Offered) -> None:
        was = before.option(step.option.id)
        if (
            was
            and was.current not in (None, step.value)
            and self._settled.get(was.id) == step.value
        ):
            text = (
                f"{self.provider.name} had changed {quote(was.id)} to {quote(was.current)}. "
                f"It was set to {quote(step.value)} again."
            )
            self.notices.append(Notice(text=text))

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
        """Have every choice set again before the next turn, whatever the provider reports."""
        self._done.clear()
        self.launched_on = None

    def explain(self, error: BridgeError) -> BridgeError:
        """A provider may answer a load with success, and only later say that it has nothing."""
        if self.resumed and session_is_gone(error):
            return history.conversation_lost(self.provider, error)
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
            if not self._only_at_launch(step):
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

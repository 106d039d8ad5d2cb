"""A running process that holds a conversation, and bringing it to what was chosen."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from anyio.to_thread import run_sync

from acp_bridge._acp.failures import INVALID_PARAMS, METHOD_NOT_FOUND, cause_of, session_is_gone
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import Provider
from acp_bridge._model.traits import CommandKind
from acp_bridge._model.types import Offered, OptionValue
from acp_bridge._model.values import dig
from acp_bridge._providers.bases import profile_of
from acp_bridge._providers.launch import files_of
from acp_bridge._providers.routing import Choice
from acp_bridge._runner.planner import Planner, Relaunch, Step
from acp_bridge._runner.process import AgentProcess
from acp_bridge._util.waiting import Timeout
from acp_bridge.events import Notice

logger = logging.getLogger("acp_bridge")

Origin = Literal["new", "resumed", "resumed_in_part", "forked", "copied"]
"""The agent itself makes a fork. The bridge makes a copy, from the agent's files."""


class Choices(NamedTuple):
    model: str | None
    options: Mapping[str, OptionValue]


class AgentSession:
    """Owns what the provider has been set to, and its running cost. There is no half-made one."""

    def __init__(
        self, process: AgentProcess, origin: Origin, cost: float | None, has_system_prompt: bool
    ) -> None:
        self.process = process
        self.provider, self.profile, self.client = process.provider, process.profile, process.client
        self.setup, self.secrets = process.plan.setup, process.client.secrets
        self.planner = Planner.of(process.provider)
        self.id = str(process.client.session_id)
        self.origin = origin
        self.files = files_of(process.plan, self.id)
        self.has_system_prompt = has_system_prompt
        """Whether it was given with the session, and so cannot be forgotten."""
        self.choices: Choices | None = None
        """What `apply` last completed."""
        folder = self.setup.folder
        self.notices = [Notice(severity="warning", text=text) for text in folder.notices]
        """What the next turn must tell."""
        self.strayed_before: str | None = None
        """The `strayed_mode` of the process before this one."""
        self._version = process.agent.version
        self._cost = cost
        self._unproven = origin != "new"
        self._launched_on = self.setup.unlisted_model
        self._sent: dict[str, OptionValue] = {}
        self._left_at: dict[str, OptionValue | None] = {}
        self._in_doubt: str | None = None
        self._found_sound: Choice | None = None
        self._settled_on: Offered | None = None
        """The offer that `apply` left. Any word of the settings replaces that object."""
        cannot_write = process.plan.confined and self.setup.rights == "read"
        if folder.careful_mode and not (self.setup.allows_all or cannot_write):
            self._fall_back_on(folder.careful_mode)
        settings = self.client.settings
        settings.amend(self.profile.effort_option, hidden_model=self.profile.takes_any_model)
        process.router.observer.opened(self.id, continued=origin != "new")

    @property
    def alive(self) -> bool:
        return self.client.open

    @property
    def offered(self) -> Offered:
        return self.client.settings.offered

    @property
    def is_settled(self) -> bool:
        """Whether its settings are known to be as `apply` left them."""
        return self.offered is self._settled_on

    @property
    def lasting_cost(self) -> float | None:
        """The running total, if a later process would go on from it."""
        return self._cost if self.profile.keeps_cost(self._version) else None

    @property
    def strayed_mode(self) -> str | None:
        """The mode that the agent has gone into by itself since `apply`."""
        if self.is_settled:
            return None
        mode = self.offered.option("mode")
        if not mode or self._left_at.get(mode.id, mode.current) == mode.current:
            return None
        return str(mode.current)

    def take_cost(self) -> dict[str, Any]:
        """The `Usage` fields for what the running total has gained since the last call."""
        stated = self.client.take_cost()
        if not stated:
            return {}
        before, (self._cost, currency) = self._cost, stated
        if before is None or self._cost < before:
            return {}
        return {"cost": round(self._cost - before, 10), "currency": currency}

    async def mark(self) -> str | None:
        """Where its conversation now ends, if its files tell."""
        try:
            return await run_sync(self.files.mark) if self.files else None
        except OSError as error:
            logger.debug("A rewind to this point will go by the transcript: %s", error)
            return None

    def warn(self, text: str) -> None:
        self.notices.append(Notice(severity="warning", text=text))

    def take_notices(self) -> list[Notice]:
        notices, self.notices = self.notices, []
        return notices

    async def apply(self, choices: Choices) -> bool:
        """Make these choices the provider's, and read them back. False if that takes a launch."""
        if self.is_settled and choices == self.choices:
            return True
        tried: list[str] = []
        self.choices, before = None, self.offered
        while step := self.planner.next_step(*choices, self.offered, self._sent, self._launched_on):
            if isinstance(step, Relaunch) or self._takes_a_launch(step, choices):
                return False
            tried.append(step.option.id)
            if tried.count(step.option.id) > 2:  # two choices that keep undoing each other
                raise self.planner.not_applied(step.option.id, step.value, step.option.current)
            await self._set(step)
            if tried.count(step.option.id) == 1:
                self._tell_if_set_again(step, before)
        strayed, self.strayed_before = self.strayed_before, None
        mode = self.offered.option("mode")
        if strayed and mode and mode.current != strayed:
            self._tell_set_again(mode.id, strayed, mode.current)
        self.choices = choices
        monitor = self.process.monitor
        if monitor:
            monitor.rule.hold_to(choices.model, self._chosen_effort(choices), self.process.is_model)
        self._left_at = {option.id: option.current for option in self.offered.options}
        self._settled_on = self.offered
        return True

    async def refuse_foreseen_swap(self) -> None:
        """Raises if another model or effort is sure to run, and no gateway would stop that."""
        swap = None if self.process.monitor else await self.foreseen_swap()
        if swap:
            raise BridgeError("model_refused", swap)

    async def foreseen_swap(self) -> str | None:
        """A message that says what is sure to run in place of the choices, and why."""
        choices, plan, mode = self.choices, self.process.plan, self.offered.option("mode")
        if not choices:
            return None
        effort = self._chosen_effort(choices)
        in_mode = str(mode.current) if mode else None
        choice = Choice(choices.model, effort, in_mode, self.offered.models)
        if choice == self._found_sound:
            return None
        swap = await run_sync(self.profile.routing.foreseen_swap, choice, plan.launch, plan.setup)
        if swap:
            return f"{self.provider.name} would run {swap}."
        self._found_sound = choice
        return None

    async def roll_back(self, earlier: Offered) -> None:
        """Undo a change that failed part-way. If even that fails, the process ends."""
        model, in_doubt, self._in_doubt = earlier.option("model"), self._in_doubt, None
        try:
            for was in sorted(earlier.options, key=lambda option: option is not model):
                now = self.offered.option(was.id)
                if not self.alive or not now or was.current is None:
                    continue
                if was.current != now.current:
                    await self._set(Step(now, was.current))
                elif was.id == in_doubt:
                    await self._set_again(Step(now, was.current))
        except BridgeError as error:
            logger.info("Ending %s, which could not be rolled back: %s", self.provider.name, error)
            self.process.end()

    def distrust_settings(self) -> None:
        """Have every choice set again before the next turn, whatever the provider reports."""
        self._sent.clear()
        self._launched_on = self._settled_on = None

    def after_answer(self) -> None:
        self._unproven = False

    def after_command(self, command: CommandKind) -> None:
        if command == "clear":  # providers go on under an id that they do not all tell
            self.process.end()
        elif command != "none":  # it may have changed any setting, unannounced
            self.distrust_settings()

    def after_failure(self, error: BridgeError) -> BridgeError:
        """Deal with a failed prompt, and return the error to raise."""
        # Anything else may mean a dead session in a living process, or a stale login.
        harmless = error.kind in ("rate_limited", "model_refused", "budget_exceeded")
        # Once an API has refused an effort, claude sends none for as long as it runs.
        lost_effort = error.kind == "model_refused" and dig(error.data, "choice") == "effort"
        if lost_effort or not harmless:
            self.process.end()
        self.distrust_settings()
        return self._explain(error)

    def _fall_back_on(self, mode: str) -> None:
        careful = self.profile.model_copy(update={"asking_modes": (mode,)})
        self.planner = replace(self.planner, profile=careful)
        self.warn(
            f"{self.provider.name} edits files unasked in this folder. So it runs in its mode "
            f'{quote(mode)}, unless you choose a mode or permissions="write".'
        )

    def _explain(self, error: BridgeError) -> BridgeError:
        """A provider may answer a load with success, and only later say that it has nothing."""
        if self._unproven and session_is_gone(error):
            return conversation_lost(self.provider, error)
        return error

    def _chosen_effort(self, choices: Choices) -> str | None:
        option = self.offered.option("effort")
        is_chosen = option and any(self.offered.option(id_) is option for id_ in choices.options)
        return str(option.current) if option and is_chosen else None

    def _only_at_launch(self, step: Step) -> bool:
        return self._is_among(step, self.profile.option_variables)

    def _is_among(self, step: Step, config_ids: Iterable[str]) -> bool:
        return any(step.option is self.offered.option(config_id) for config_id in config_ids)

    def _takes_a_launch(self, step: Step, choices: Choices) -> bool:
        """Never for a process that has just been launched with these options: it has failed."""
        if self._left_at and self._is_among(step, self.profile.restart_for):
            return self._left_at.get(step.option.id) != step.value
        had_its_chance = not self._left_at and (self.setup.model, self.setup.options) == choices
        unmet = step.option.current != step.value
        return unmet and not had_its_chance and self._only_at_launch(step)

    def _tell_if_set_again(self, step: Step, before: Offered) -> None:
        was = before.option(step.option.id)
        if (
            was
            and was.current not in (None, step.value)
            and self._left_at.get(was.id) == step.value
        ):
            self._tell_set_again(was.id, was.current, step.value)

    def _tell_set_again(self, option_id: str, strayed: object, value: object) -> None:
        text = (
            f"{self.provider.name} had changed {quote(option_id)} to {quote(strayed)}. "
            f"It was set to {quote(value)} again."
        )
        self.notices.append(Notice(text=text))

    async def _set_again(self, step: Step) -> None:
        try:
            await self._set(step)
        except BridgeError as error:
            if error.code is None:  # one that refuses both values has taken neither
                raise
        self._in_doubt = None

    async def _set(self, step: Step) -> None:
        option, value = step.option, step.value
        is_model = option is self.offered.option("model")
        seconds, name = self.provider.timeouts.call, self.provider.name
        try:
            if not self._only_at_launch(step):
                with self.client.within(Timeout(seconds)):
                    await self._send(step)
        except BaseException as error:
            if isinstance(error, BridgeError) and error.code and not session_is_gone(error):
                if error.code not in (INVALID_PARAMS, METHOD_NOT_FOUND):
                    self._in_doubt = option.id  # it may have failed half-way
                raise self._refusal(step, error) from None
            self.process.end()  # it may yet take effect
            if isinstance(error, TimeoutError):
                raise BridgeError(
                    "timeout",
                    f"{name} did not set {quote(option.id)} within {seconds:g} s, and was stopped. "
                    "Try again, or raise Timeouts.call.",
                    retryable=True,
                    remedy="raise_timeout",
                ) from None
            if isinstance(error, BridgeError):
                raise self._explain(error) from None
            raise
        if is_model:
            self.distrust_settings()  # options may have been reset with it
        found = (self.offered.option(option.id) or option).current
        if found != value:
            raise self.planner.not_applied(option.id, value, found)
        self._sent[option.id] = value

    async def _send(self, step: Step) -> None:
        try:
            await self.client.set(step.option, step.value)
        except BridgeError as error:
            if not (self.profile.already_set and self.profile.already_set in str(error)):
                raise
            if step.option.current != step.value:
                # The agent has the value but reports another, and a refused call corrects
                # nothing. So it must leave the value, and then take it again.
                await self.client.set(step.option, self.profile.asking_modes[0])
                await self.client.set(step.option, step.value)

    def _refusal(self, step: Step, error: BridgeError) -> BridgeError:
        if error.kind != "provider_error":
            return error
        hint = self.profile.mode_hint if step.option is self.offered.option("mode") else ""
        return BridgeError(
            "unsupported" if error.code == METHOD_NOT_FOUND else "not_applied",
            f"Could not set {quote(step.option.id)} to {quote(step.value)}. "
            f"{self.provider.name} said: {cause_of(error)}\n"
            f"{hint or 'Choose another value, or clear the choice with None.'}",
            code=error.code,
            data=error.data,
            remedy="clear_choice",
        )


def conversation_lost(provider: Provider, refusal: BridgeError | None) -> BridgeError:
    cause = cause_of(refusal) if refusal else "It cannot resume it, and there is no transcript."
    hint = profile_of(provider).resume_hint
    if hint:
        hint += " "
    return BridgeError(
        "conversation_lost",
        f"{provider.name} no longer has this session's conversation: {cause}\n"
        f"{hint}Check its home and the session's directory. Or go on in a new conversation with "
        "switch_provider(): name the same provider, give the model and options again, and "
        "pass history=False to leave the transcript behind.",
        code=refusal.code if refusal else None,
        data=refusal.data if refusal else None,
        remedy="switch_provider",
    )

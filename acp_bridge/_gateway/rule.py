"""Which requests the gateway refuses for their model or their effort."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import Provider
from acp_bridge._model.usage import Role
from acp_bridge._providers.bases import profile_of


@dataclass(frozen=True)
class Asked:
    """What one request asks of the API."""

    role: Role | None
    model: str | None
    effort: str | None
    tool_models: tuple[str, ...] = ()
    """The models that its tools would run on the API's side, such as an advisor."""


class Rule:
    """Owns the choice that one process's requests are held to."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._routing = profile_of(provider).routing
        self._is_model: Callable[[str, str], bool] = self._routing.same_model
        self._choice: tuple[str | None, str | None] | None = None
        self._picked: set[str] = set()
        """The models that the agent picked for the conversation, if the choice left that open."""

    def hold_to(
        self, model: str | None, effort: str | None, is_model: Callable[[str, str], bool]
    ) -> None:
        """`is_model` says whether a model, its second argument, honours a choice."""
        if self._choice != (model, effort):
            self._picked.clear()
        self._choice, self._is_model = (model, effort), is_model

    def objection(self, asked: Asked) -> BridgeError | None:
        """Why the request may not leave, or None if it may."""
        if not self._applies_to(asked):
            return None
        choice, reason = "model", self._wrong_model(asked)
        if reason is None:
            choice, reason = "effort", self._wrong_effort(asked)
        if reason is None:
            return None
        message = f"The gateway refused a request of {self._provider.name}'s: {reason}."
        return BridgeError("model_refused", message, data={"choice": choice}, remedy="allow_model")

    def _applies_to(self, asked: Asked) -> bool:
        if self._provider.gateway == "enforce":
            return asked.role not in ("side", "compaction")  # The conversation needs those.
        is_surely_main = asked.role == "main" and not self._routing.guesses_role
        is_readable = asked.model is not None and self._choice is not None
        return self._provider.gateway == "auto" and is_surely_main and is_readable

    def _wrong_model(self, asked: Asked) -> str | None:
        if self._choice is None:
            return "no model has been set yet"
        if asked.model is None:
            return "it cannot read which model the request asks for"
        chosen = self._choice[0]
        is_main = asked.role != "subagent"
        if is_main and self._is_open:
            self._picked.add(asked.model)
        wanted = [("the conversation" if is_main else "a sub-agent", asked.model)]
        if self._provider.gateway == "enforce":
            wanted += [("a tool", model) for model in asked.tool_models]
        for who, model in wanted:
            is_allowed = any(fnmatchcase(model, glob) for glob in self._provider.allowed_models)
            if not (is_allowed or self._is_chosen(model)):
                return (
                    f"{who} asked for {quote(model)}, and the chosen model is "
                    f"{quote(chosen or 'default')}. Choose that model, or add it to allowed_models"
                )
        return None

    def _wrong_effort(self, asked: Asked) -> str | None:
        effort = self._choice and self._choice[1]
        # A further model may have no such setting.
        takes_effort = self._is_chosen(asked.model or "") or asked.effort
        if asked.role == "subagent" or not (effort and takes_effort):
            return None
        if self._routing.same_effort(effort, asked.effort):
            return None
        sent = f"effort {quote(asked.effort)}" if asked.effort else "no effort"
        return (
            f"the request has {sent}, and the chosen effort is {quote(effort)}. "
            "Choose an effort that the model has, and that no setting overrides"
        )

    @property
    def _chosen(self) -> str:
        return (self._choice and self._choice[0]) or "default"

    @property
    def _is_open(self) -> bool:
        """A choice such as `default` or `auto` fits any name at all.

        The main conversation is then the agent's to place, and sub-agents are held to its pick.
        """
        return self._is_model(self._chosen, "")

    def _is_chosen(self, model: str) -> bool:
        return model in self._picked if self._is_open else self._is_model(self._chosen, model)

"""What `gateway="enforce"` lets through."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from acp_bridge._model.errors import quote
from acp_bridge._model.usage import Role
from acp_bridge._providers.routing import Routing


@dataclass(frozen=True)
class Asked:
    """What one request asks of the API."""

    role: Role | None
    model: str | None
    effort: str | None


class Rule:
    """The rule for one choice of model and effort."""

    def __init__(
        self, routing: Routing, allowed: Sequence[str], model: str | None, effort: str | None
    ) -> None:
        self.choice = (model, effort)
        self._routing = routing
        self._allowed = allowed
        # A choice such as `default` or `auto` fits any name at all. The main conversation is then
        # the provider's to place, and sub-agents are held to the models that it picked.
        self._is_open = model is None or routing.same_model(model, "")
        self._picked: set[str] = set()

    def admit(self, asked: Asked) -> str | None:
        """Why a main or sub-agent request may not leave, or None if it may."""
        if asked.model is None:
            return "it cannot read which model the request asks for"
        model, effort = self.choice
        is_main = asked.role != "subagent"
        if self._is_open and is_main:
            self._picked.add(asked.model)
        is_chosen = asked.model in self._picked or (
            not self._is_open and self._routing.same_model(model or "", asked.model)
        )
        if not is_chosen and not any(fnmatchcase(asked.model, glob) for glob in self._allowed):
            return (
                f"{'the conversation' if is_main else 'a sub-agent'} asked for "
                f"{quote(asked.model)}, and the chosen model is {quote(model or 'default')}. "
                "Choose that model, or add it to allowed_models"
            )
        takes_effort = is_chosen or asked.effort  # a further model may have no such setting
        if (
            is_main
            and effort
            and takes_effort
            and not self._routing.same_effort(effort, asked.effort)
        ):
            sent = f"effort {quote(asked.effort)}" if asked.effort else "no effort"
            return (
                f"the request has {sent}, and the chosen effort is {quote(effort)}. "
                "Choose an effort that the model has, and that no setting overrides"
            )
        return None

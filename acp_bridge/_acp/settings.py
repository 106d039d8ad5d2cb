"""A session's settings as one list, whichever of ACP's two mechanisms carries each."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from acp_bridge._model.types import AgentInfo, Choice, Offered, Option, OptionValue
from acp_bridge._model.values import dig, objects

# slot: its key in a reply, the current id, the list, the id in the list, the method, its parameter
_OLDER = {
    "model": ("models", "currentModelId", "availableModels", "modelId", "set_model", "modelId"),
    "mode": ("modes", "currentModeId", "availableModes", "id", "set_mode", "modeId"),
}


class Settings:
    def __init__(self) -> None:
        self.offered = Offered()
        self.agent: AgentInfo | None = None
        self.changing = False
        self.unconfirmed: set[str] = set()
        """The options whose value the provider acknowledged but never stated."""
        self._recalled = False
        self._config = Offered()
        self._older: dict[str, Option] = {}
        self._effort_id: str | None = None
        self._hidden_model = False
        self._model_is_config = False

    def amend(self, effort_id: str | None, *, hidden_model: bool) -> None:
        """Add what the agent does not say: which option is the effort, and that it has a model."""
        self._effort_id = effort_id
        if hidden_model and not self.offered.option("model"):
            self._older["model"] = Option(id="model", name="Model", category="model")
            self._hidden_model = True
        self._combine()

    def absorb(self, message: Any) -> dict[str, OptionValue | None]:
        """Take in whatever a reply or an update says of settings. Returns the changed values."""
        before = {option.id: option.current for option in self.offered.options}
        for slot, (key, current, listed, id_key, _, _) in _OLDER.items():
            if isinstance(state := dig(message, key), dict):
                self._older[slot] = Option(
                    id=slot,
                    name=slot.title(),
                    category=slot,
                    current=_text(state.get(current)),
                    choices=tuple(_choices(state.get(listed), id_key)),
                )
        if isinstance(listed_options := dig(message, "configOptions"), list):
            self._config = Offered(options=tuple(map(_option, objects(listed_options))))
            self.unconfirmed -= {option.id for option in self._config.options}
        self._combine()
        if (mode := _text(dig(message, "currentModeId"))) and (
            option := self.offered.option("mode")
        ):
            self._assume(option.id, mode)
            self.unconfirmed.discard(option.id)
        now = {option.id: option.current for option in self.offered.options}
        return {key: value for key, value in now.items() if before.get(key, value) != value}

    def take_in(self, values: Mapping[str, OptionValue | None]) -> dict[str, OptionValue | None]:
        """For changes that a provider shows in a way of its own. Returns those that are news."""
        changed: dict[str, OptionValue | None] = {}
        for config_id, value in values.items():
            if (option := self.offered.option(config_id)) and option.current != value:
                self._assume(option.id, value)
                changed[option.id] = value
        return changed

    def recall(self, earlier: Offered) -> None:
        """For a resumed session that states no settings: the last ones seen, values unknown."""
        options = [option.model_copy(update={"current": None}) for option in earlier.options]
        self._config, self._recalled = Offered(options=tuple(options)), True
        self._combine()

    def try_older(self, option: Option) -> bool:
        """Which mechanism a recalled option had is not kept. False if there is no other to try."""
        if self._hidden_model and option.id == "model" and not self._model_is_config:
            self._model_is_config = True  # nor does a hidden one show its mechanism
            return True
        if recalled := self._recalled and option.id in _OLDER:
            self._older = {each.id: each for each in self._config.options if each.id in _OLDER}
            self._config, self._recalled = Offered(), False
            self._combine()
        return recalled

    def request(self, option: Option, value: OptionValue) -> tuple[str, dict[str, Any]]:
        """The method and parameters that set an option."""
        is_config = self._model_is_config and option.id == "model"
        if self._config.option(option.id) is None and not is_config:
            *_, method, parameter = _OLDER[option.id]
            return f"session/{method}", {parameter: value}
        kind = {"type": "boolean"} if isinstance(value, bool) else {}
        return "session/set_config_option", {"configId": option.id, "value": value, **kind}

    @contextmanager
    def change(self, option: Option, value: OptionValue) -> Iterator[None]:
        """Round a call that sets an option: a bare acknowledgement is taken at its word."""
        before = set(self.unconfirmed)
        self.unconfirmed.add(option.id)
        self.changing = True
        try:
            yield
        except BaseException:
            self.unconfirmed = before
            raise
        finally:
            self.changing = False
        if option.id in self.unconfirmed:
            self._assume(option.id, value)

    def _assume(self, option_id: str, value: OptionValue | None) -> None:
        def updated(option: Option) -> Option:
            return option.model_copy(update={"current": value} if option.id == option_id else {})

        self._config = Offered(options=tuple(map(updated, self._config.options)))
        self._older = {slot: updated(option) for slot, option in self._older.items()}
        self._combine()

    def _combine(self) -> None:
        older = [option for slot, option in self._older.items() if not self._config.option(slot)]
        effort = {"category": "thought_level"}
        listed = (
            option.model_copy(update=effort) if option.id == self._effort_id else option
            for option in self._config.options
        )
        self.offered = Offered(options=(*listed, *older), agent=self.agent)


def _option(raw: dict[str, Any]) -> Option:
    current = raw.get("currentValue")
    return Option(
        id=str(raw.get("id")),
        name=_text(raw.get("name")) or str(raw.get("id")),
        description=_text(raw.get("description")),
        category=_text(raw.get("category")),
        type=_text(raw.get("type")) or "select",
        current=current if isinstance(current, str | bool) else None,
        choices=tuple(_choices(raw.get("options"), "value")),
    )


def _choices(listed: Any, id_key: str, group: str | None = None) -> Iterator[Choice]:
    for raw in objects(listed):
        name, value = _text(raw.get("name")), _text(raw.get(id_key))
        if value is None:
            yield from _choices(raw.get("options"), id_key, name or _text(raw.get("group")))
        else:
            description = _text(raw.get("description"))
            yield Choice(value=value, name=name or value, description=description, group=group)


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None

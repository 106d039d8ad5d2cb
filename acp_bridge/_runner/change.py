"""A requested change of model and options, checked the same way whether or not a process lives."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import Provider
from acp_bridge._model.snapshot import Snapshot, changed
from acp_bridge._model.types import Offered, OptionValue
from acp_bridge._model.values import FrozenDict, check_id
from acp_bridge._providers.bases import profile_of


class Keep(enum.Enum):
    """An argument that was not given, where None means to clear a choice."""

    KEEP = "keep"

    def __repr__(self) -> str:
        return "<keep>"


KEEP = Keep.KEEP
Options = Mapping[str, OptionValue | None]


@dataclass(frozen=True)
class RequestedChange:
    """The model and options to change. An option that is None is cleared."""

    model: str | Keep | None
    options: Options

    @classmethod
    def checked(cls, model: str | Keep | None, options: Options | None) -> "RequestedChange":
        if not isinstance(options, Mapping | None):
            raise BridgeError("invalid_argument", "config_options must map option ids to values.")
        rest = {check_id(key, "An option's id"): value for key, value in (options or {}).items()}
        if "model" in rest:
            if model not in (KEEP, rest["model"]):
                raise BridgeError("invalid_argument", "Two models were given. Give one.")
            model = rest.pop("model")  # type: ignore[assignment]  # checked below
        if model is not None and model is not KEEP:
            check_id(model, "A model id")
        for key, value in rest.items():
            if not isinstance(value, str | bool | None):
                raise BridgeError(
                    "invalid_argument",
                    f"The value of {quote(key)} must be a string, a boolean, or None to clear it.",
                )
            if isinstance(value, str):
                check_id(value, f"The value of {quote(key)}")
        return cls(model, rest)

    @classmethod
    def initial(cls, model: str | None, options: Options | None) -> "RequestedChange":
        """For a record that has no model to clear."""
        return cls.checked(KEEP if model is None else model, options)

    def spelled_for(self, provider: Provider) -> "RequestedChange":
        if not isinstance(self.model, str):
            return self
        model, implied = profile_of(provider).routing.respell(self.model)
        return RequestedChange(model, {**implied, **self.options})

    def applied_to(
        self, record: Snapshot, provider: Provider, offered: Offered | None = None
    ) -> Snapshot:
        def slot(config_id: str) -> str:
            option = offered.option(config_id) if offered else None
            return option.id if option else config_id

        change = self.spelled_for(provider)
        replaced = set(map(slot, change.options))
        kept = {key: v for key, v in record.config_options.items() if slot(key) not in replaced}
        given = {key: value for key, value in change.options.items() if value is not None}
        model = record.model if change.model is KEEP else change.model
        if slot("mode") in replaced:
            record = changed(record, strayed_mode=None)
        return changed(record, model=model, config_options=FrozenDict(kept | given))

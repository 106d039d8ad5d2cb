"""What the methods take and give, where JSON differs from Python.

A type under `SkipValidation` is there for the OpenRPC document. `Session` checks the value.
"""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Annotated, Any, Literal, Self, Union, get_type_hints

from pydantic import (
    AliasChoices,
    Base64Bytes,
    ConfigDict,
    Field,
    SkipValidation,
    StrictBool,
    create_model,
)

from acp_bridge import entries, events
from acp_bridge._model.content import Image, Resource
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import (
    AgentInfo,
    Confinement,
    Message,
    Offered,
    Option,
    OptionValue,
    Usage,
)
from acp_bridge._model.values import Input, Items, Value
from acp_bridge._runner.change import KEEP
from acp_bridge._session.arguments import PathLike
from acp_bridge._session.state import OpenSession
from acp_bridge.events import Event

_Key = Annotated[str, Field(description="A session's id or name.")]


class TextPart(Input):
    type: Literal["text"]
    text: str


_Part = str | TextPart | Image | Resource

_BY_TYPE: dict[Any, Any] = {bool: StrictBool, PathLike: str, PathLike | None: str | None}
_BY_NAME: dict[str, Any] = {
    "additional_dirs": Items[str],
    "answer.value": Annotated[bool | str | dict[str, Any] | None, SkipValidation],
    "config_options": Annotated[dict[str, OptionValue | None] | None, SkipValidation],
    "content": Annotated[_Part | list[_Part], SkipValidation],
    "data": Annotated[Base64Bytes, Field(description="What `export` gave.")],
    "model": str | None,
    "output": Annotated[dict[str, Any] | None, Field(description="A JSON Schema.")],
    "rebind": StrictBool | Literal["same_identity"],
    "snapshot": Annotated[Snapshot | str, SkipValidation],
    "transcript": Items[Message] | None,
    "value": Annotated[OptionValue | None, SkipValidation],
}
_WHOLE_FIELDS: dict[str, tuple[Any, Any]] = {
    "id_or_name": (_Key, Field(validation_alias=AliasChoices("session_id", "id_or_name"))),
    "permissions": (
        Literal["deny", "read", "write", "all", "ask"] | None,
        Field(None, description='With "ask", a question is a `request_permission` or in the log.'),
    ),
    "on_elicitation": (
        StrictBool,
        Field(False, description="Send the provider's forms as a `request_elicitation`."),
    ),
    "on_change": (
        StrictBool,
        Field(False, description="Send each new snapshot as a `snapshot_changed` notification."),
    ),
}


class Params(Input):
    """No parameters."""

    model_config = ConfigDict(title="params", use_attribute_docstrings=True)


class OfSession(Params):
    session_id: _Key


class Close(OfSession):
    interrupt: StrictBool = False
    """Fail the prompts that are running or queued, instead of waiting for them."""


class Follow(OfSession):
    after: Annotated[int, Field(ge=0, strict=True)] = 0
    """The `seq` of the last entry that you have."""
    wait: Annotated[float, Field(ge=0, le=3600, strict=True)] = 25
    """The seconds to wait for an entry, if there is none yet."""


def params_of(function: Callable[..., Any], base: type[Params]) -> type[Params]:
    """The model that checks a request's `params` for this Python method."""
    hints, fields = get_type_hints(function), dict[str, Any]()
    for name, parameter in list(inspect.signature(function).parameters.items())[1:]:
        if name == "tools":  # JSON cannot carry a function
            continue
        default = ... if parameter.default is parameter.empty else parameter.default
        if default is KEEP:
            kept = "Left out, the choice is kept. Null clears it."
            default = Field(None, description=kept, json_schema_extra=_without_default)
        by_name = _BY_NAME.get(f"{function.__name__}.{name}") or _BY_NAME.get(name)
        wire_type = by_name or _BY_TYPE.get(hints[name], hints[name])
        fields[name] = _WHOLE_FIELDS.get(name, (wire_type, default))
    return create_model(f"{function.__name__}_params", __base__=base, **fields)


def _without_default(schema: dict[str, Any]) -> None:
    del schema["default"]


class SessionState(Value):
    session_id: str
    name: str | None
    provider: str
    cwd: str
    model: str | None
    config_options: dict[str, OptionValue]
    has_live_session: bool
    usage: Usage
    agent: AgentInfo | None
    sandbox: Confinement | None

    @classmethod
    def of(cls, session: OpenSession) -> Self:
        record, runtime = session.record.snapshot, session.runtime
        return cls(
            session_id=record.id,
            name=record.name,
            provider=record.provider,
            cwd=record.cwd,
            model=record.model,
            config_options=dict(record.config_options),
            has_live_session=runtime.live is not None,
            usage=session.record.usage,
            agent=runtime.agent_info,
            sandbox=runtime.confinement,
        )


class Submitted(Value):
    turn_id: str


def kinds_in(module: ModuleType) -> tuple[type[Event], ...]:
    named = (vars(module)[name] for name in module.__all__)
    return tuple(kind for kind in named if issubclass(kind, Event) and kind is not Event)


_LOGGED = kinds_in(events) + kinds_in(entries)


class LogEntry(Value):
    seq: int
    turn_id: str | None
    event: Union[_LOGGED]  # type: ignore[valid-type]  # noqa: UP007


class Offer(Value):
    """A provider's settings, with its models picked out."""

    options: tuple[Option, ...]
    models: list[str]
    model: str | None

    @classmethod
    def of(cls, offered: Offered) -> Self:
        return cls(options=offered.options, models=offered.models, model=offered.model)

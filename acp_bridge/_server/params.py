"""What the methods take and give, as far as the public values do not already say it.

A field under `SkipValidation` is typed for the OpenRPC document, and checked by `Session`.
"""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, ConfigDict, Field, SkipValidation, StrictBool

from acp_bridge._content import Image, Resource
from acp_bridge._providers.provider import Provider
from acp_bridge._store.record import Snapshot
from acp_bridge._types import Message, Option, OptionValue
from acp_bridge._values import Input, Value

_Options = SkipValidation[dict[str, OptionValue | None] | None]
_Key = Annotated[str, Field(description="A session's id or name.")]


def _without_default(schema: dict[str, Any]) -> None:
    del schema["default"]


class TextPart(Input):
    type: Literal["text"]
    text: str


_Part = str | TextPart | Image | Resource


class Params(Input):
    """No parameters."""

    model_config = ConfigDict(title="params", use_attribute_docstrings=True)


class Hooks(Params):
    permissions: Literal["deny", "read", "all", "ask"] | None = None
    """With "ask", each question is sent to the client as a `request_permission`."""
    on_elicitation: StrictBool = False
    """Send the provider's forms to the client as a `request_elicitation`."""
    on_change: StrictBool = False
    """Send each new snapshot as a `snapshot_changed` notification."""


class OfSession(Params):
    session_id: _Key


class OfRecord(Params):
    session_id: _Key = Field(validation_alias=AliasChoices("session_id", "id_or_name"))


class Create(Hooks):
    provider: str | Provider
    cwd: str
    name: str | None = None
    model: str | None = None
    config_options: _Options = None
    adopt: str | None = None
    keep_transcript: StrictBool = True


class Open(Hooks, OfRecord):
    provider: str | Provider | None = None
    cwd: str | None = None
    rebind: StrictBool = False


class Restore(Hooks):
    snapshot: SkipValidation[Snapshot | str]
    provider: str | Provider | None = None
    cwd: str | None = None
    name: str | None = None
    rebind: StrictBool = False
    replace: StrictBool = False
    fork: StrictBool = False
    transcript: list[Message] | None = None


class SetModel(OfSession):
    model: str | None


class SetConfigOption(OfSession):
    config_id: str
    value: SkipValidation[OptionValue | None]


class Configure(OfSession):
    model: str | None = Field(default=None, json_schema_extra=_without_default)
    """Left out, the choice is kept. Null clears it."""
    config_options: _Options = None


class Fork(Hooks, Configure):
    name: str | None = None
    provider: str | Provider | None = None


class SwitchProvider(OfSession):
    provider: str | Provider
    model: str | None = None
    config_options: _Options = None
    history: StrictBool = True


class Prompt(OfSession):
    content: SkipValidation[_Part | list[_Part]]


class Close(OfSession):
    interrupt: StrictBool = False
    """Fail the prompts that are running or queued, instead of waiting for them."""


class SessionState(Value):
    session_id: str
    name: str | None
    provider: str
    cwd: str
    model: str | None
    config_options: dict[str, OptionValue]
    has_live_session: bool


class Offer(Value):
    """A provider's settings, with its models picked out."""

    options: tuple[Option, ...]
    models: list[str]
    model: str | None

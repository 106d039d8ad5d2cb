"""Values to JSON, for the wire and the log."""

import json
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python


def encode(value: Any) -> bytes:
    """JSON in ASCII, since some line readers also split at Unicode's own line separators."""
    try:
        return to_json(value, by_alias=False, inf_nan_mode="null", ensure_ascii=True)
    except PydanticSerializationError:  # a lone surrogate, or deep nesting
        finite = json.loads(json.dumps(value, default=_plain), parse_constant=lambda name: None)
        return json.dumps(finite, separators=(",", ":")).encode()


def encode_event(event: BaseModel) -> bytes:
    """The same bytes as `encode` in a third of the time, for the events that allow it."""
    try:
        line = event.__pydantic_serializer__.to_json(event)
    except PydanticSerializationError:
        return encode(event)
    return line if line.isascii() else encode(event)


def _plain(value: object) -> Any:
    if not isinstance(value, BaseModel):
        return to_jsonable_python(value)
    hidden = {name for name, field in type(value).model_fields.items() if field.exclude}
    return {name: item for name, item in value if name not in hidden}

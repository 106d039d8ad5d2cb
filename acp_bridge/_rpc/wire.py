"""Lines to values, and the shape of an error."""

import json
import math
from typing import Any

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Result
from acp_bridge._model.values import MOST_JSON_VALUES, Value, has_more_values
from acp_bridge._transport.framing import Line, depth

LINE_BYTES = 128 * 1024 * 1024
NESTING = 200

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
BRIDGE_ERROR = -32000


class ErrorData(Value):
    """The `data` of every error."""

    kind: str
    retryable: bool = False
    prompt_sent: bool = False
    code: int | None = None
    """The provider's own error code."""
    data: Any = None
    """The provider's own error data."""
    partial: Result | None = None
    """What a failed turn had produced."""


class BadLine(Exception):
    def __init__(self, code: int, kind: str, message: str) -> None:
        self.reply = error_reply(None, code, kind, message)


def error_reply(request_id: Any, code: int, kind: str, message: str) -> dict[str, Any]:
    error = {"code": code, "message": message, "data": ErrorData(kind=kind)}
    return {"jsonrpc": "2.0", "id": request_id, "error": error}


def error_of(error: BridgeError) -> tuple[int, str, ErrorData]:
    data = ErrorData.model_construct(
        **{name: getattr(error, name) for name in ErrorData.model_fields}
    )
    return INVALID_PARAMS if error.kind == "invalid_argument" else BRIDGE_ERROR, error.message, data


def is_blank(line: Line) -> bool:
    return line is not None and not line.removeprefix(b"\xef\xbb\xbf").strip()


def is_response(message: Any) -> bool:
    is_object = isinstance(message, dict)
    return is_object and "method" not in message and ("result" in message or "error" in message)


def decode(line: Line) -> Any:
    """The JSON in a line. None is what the framer gives for a line that was too long."""
    if line is None:
        message = f"A line is longer than {LINE_BYTES:,} bytes. Link to large files by their URI."
        raise BadLine(INVALID_REQUEST, "limit_exceeded", message)
    if has_more_values(line, MOST_JSON_VALUES):
        message = f"A line has more than {MOST_JSON_VALUES:,} JSON values. Send fewer at a time."
        raise BadLine(INVALID_REQUEST, "limit_exceeded", message)
    try:
        value = json.loads(line.decode("utf-8-sig"), parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise _too_deep() from None
    except UnicodeDecodeError as error:
        problem = f"is not UTF-8 at byte {error.start + 1}"
    except json.JSONDecodeError as error:
        problem = f"is not JSON at character {error.pos + 1}"
    except ValueError:
        problem = "has NaN, Infinity or a number that is too large"
    else:
        if depth(value) > NESTING:
            raise _too_deep()
        return value
    message = f"The line {problem}. Write each message as one line of JSON, in UTF-8."
    raise BadLine(PARSE_ERROR, "parse_error", message)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _too_deep() -> BadLine:
    message = f"The message is nested more than {NESTING} levels deep. Flatten it."
    return BadLine(INVALID_REQUEST, "limit_exceeded", message)

"""A refusal that is an HTTP status, and not a JSON-RPC error."""

from starlette.responses import JSONResponse

from acp_bridge._model.errors import BridgeError

_STATUS_OF_KIND = {
    "invalid_argument": 400,
    "forbidden": 403,
    "session_not_found": 404,
    "limit_exceeded": 410,  # a reader that is behind the log
    "store_failed": 503,
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


class Refusal(Exception):
    def __init__(self, status: int, kind: str, message: str, data: object = None) -> None:
        error = {"kind": kind, "message": message, "retryable": status == 503, "data": data}
        self.response = JSONResponse({"error": error}, status, _HEADERS.get(status))

    @classmethod
    def of(cls, error: BridgeError) -> "Refusal":
        status = 503 if error.retryable else _STATUS_OF_KIND.get(error.kind, 409)
        return cls(status, error.kind, error.message, error.data)

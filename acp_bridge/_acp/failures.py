"""Telling a provider's errors apart. Codes are not enough: the cause often hides in the data."""

import json
import re
from typing import Any

from acp_bridge._errors import BridgeError
from acp_bridge._values import dig

METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
AUTH_REQUIRED = -32000
_NOT_FOUND = -32002

_RATE = r"rate.?limit|quota|usage.?limit|too many requests|resource.{0,10}exhausted|credit balance"
_AUTH = r"authenticat|unauthori[sz]ed|(invalid|incorrect).{0,8}api.?key|api.?key.{0,8}valid"
_PASSING = r"overloaded|server.?error|unavailable|high demand|disconnected"
_GONE = r"(session|thread|conversation)\b.{0,60}\bnot found|(unknown|no such) session|no rollout"
_DETAIL_CHARS = 2000
_CONTROLS = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\a\x1b\n]*(\a|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)


def printable(text: str) -> str:
    """A provider's words without terminal escapes, since errors get printed."""
    return _CONTROLS.sub("", text)


def classify(provider: str, error: Any, login_hint: str) -> BridgeError:
    """The error for a JSON-RPC error object whose secrets are already masked."""
    code, data = dig(error, "code"), dig(error, "data")
    code = code if type(code) is int else INTERNAL_ERROR
    said = str(dig(error, "message") or error).strip()[:_DETAIL_CHARS]
    if data is not None:
        said += f" {json.dumps(data, ensure_ascii=False)[:_DETAIL_CHARS]}"
    said = printable(said)

    def says(words: str, status: str) -> bool:
        return bool(re.search(rf"{words}|(?<![\w.:/-]){status}(?![\w-])", f"{code} {said}", re.I))

    if says(_RATE, "429"):  # first, because quota errors may come with the code for auth
        message = (
            f"{provider} hit a rate limit or quota: {said}\nWait, or switch model or provider."
        )
        return BridgeError("rate_limited", message, retryable=True, code=code, data=data)
    if code == AUTH_REQUIRED or says(_AUTH, "401"):
        message = f"{provider} has no valid credentials: {said}\n{login_hint}"
        return BridgeError("auth_required", message, code=code, data=data)
    passing = says(_PASSING, r"5\d\d") or bool(re.search(_GONE, said, re.I))
    advice = "Try again." if passing else "Check its set-up, or record a wire trace."
    message = f"{provider} failed: {said}\n{advice}"
    return BridgeError("provider_error", message, retryable=passing, code=code, data=data)


def session_is_gone(error: BridgeError) -> bool:
    """Whether the provider says that it does not know the session."""
    return error.kind == "provider_error" and (
        error.code == _NOT_FOUND or bool(re.search(_GONE, error.message, re.I))
    )


def cause_of(error: BridgeError) -> str:
    """The provider's own words in an error from `classify`, without our advice."""
    return error.message.partition(": ")[2].rpartition("\n")[0]

"""Telling a provider's errors apart.

ACP's own code for a quota or an overload decides, or else the HTTP status, or else the API's type
for the error. Words only choose among the causes that those leave open, or among all of them when
the provider passed on none.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from acp_bridge._model.errors import BridgeError, ErrorKind, Remedy
from acp_bridge._model.values import dig

INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
AUTH_REQUIRED = -32000
_NOT_FOUND = -32002
_QUOTA_EXCEEDED = -32003
_OVERLOADED = -32004

_GONE = r"(session|thread|conversation)\b.{0,60}\bnot found|(unknown|no such) session|no rollout"
_SHORT_STOP = r'(?:"errorKind": "|returned, reason: )(max_output_tokens|content_filter)'
_DETAIL_CHARS = 2000
_CONTROLS = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\a\x1b\n]*(\a|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)


@dataclass(frozen=True)
class _Cause:
    words: str
    kind: ErrorKind
    summary: str
    advice: str
    retryable: bool = False
    remedy: Remedy | None = None


_UNPAID = _Cause(
    r"billing_error|insufficient_quota|credit balance|quota exceeded\. check your plan"
    r"|insufficient.(account.)?(balance|credits?|funds)|exceeded_current_quota_error",
    "rate_limited",
    "is out of credit",
    "Add credit to the account, or switch provider.",
)
_RATE = _Cause(
    r"rate.?limit|quota(?! project)|usage.?limit|too many requests|resource.{0,10}exhausted",
    "rate_limited",
    "hit a rate limit or quota",
    "Wait, or switch model or provider.",
    retryable=True,
)
_CAPPED = _Cause(
    r"usage limits", "rate_limited", "hit a spending limit", "Raise it, or switch provider."
)
_BAD_KEY = _Cause(
    r"authenticat|unauthori[sz]ed|(invalid|incorrect).{0,8}api.?key"
    r"|api.?key.{0,8}(valid|expired)|key was reported as leaked",
    "auth_required",
    "has no valid credentials",
    "{login_hint}",
)
_FORBIDDEN = _Cause(
    r"quota project",
    "auth_required",
    "was refused access",
    "Check that its key or login may use this model, project and region.",
)
_TOO_LONG = _Cause(
    r"(prompt|input) is too long|context.(window|length|size)|input token count|request.too.large"
    r"|exceeded model token limit|context exceeds model limit",
    "provider_error",
    "was sent more than the model can read",
    "Send less, compact the conversation, or start a new session.",
)
_NO_MODEL = _Cause(
    r"\bmodels?\b.{0,80}(not found|not exist|no longer available)|entity was not found",
    "provider_error",
    "did not find the model at its API",
    "Choose another model, or check the base URL.",
)
_REFUSED = _Cause(
    r"invalid.request",
    "provider_error",
    "had its request refused",
    "It would fail again as it is. Change the prompt, model or options, or record a wire trace.",
    remedy="record_trace",
)
_UNREACHABLE = _Cause(
    r"connection (error|refused)|unable to connect|fetch failed|error sending request",
    "provider_error",
    "cannot reach its API",
    "Check the network, the proxy and the base URL, and try again.",
    retryable=True,
)
_PASSING = _Cause(
    r"overloaded|server.?error|unavailable|high demand|disconnected",
    "provider_error",
    "failed",
    "Try again.",
    retryable=True,
)
# Some versions of llama.cpp answer with 500 to a prompt that can never fit.
_TOO_LONG_FOR_SERVER = replace(_TOO_LONG, words=r"exceeds the available context size")
_FORGOTTEN = replace(_PASSING, words=_GONE)  # the next turn starts it again
_UNKNOWN = _Cause(
    "",
    "provider_error",
    "failed",
    "Check its set-up, or record a wire trace.",
    remedy="record_trace",
)

# The first cause whose words are there, or else the last.
_CAUSES_OF_STATUS = {
    400: (_UNPAID, _CAPPED, _TOO_LONG, _BAD_KEY, _NO_MODEL, _REFUSED),
    401: (_BAD_KEY,),
    402: (_UNPAID,),
    403: (_UNPAID, _BAD_KEY, _FORBIDDEN),
    404: (_FORGOTTEN, _NO_MODEL),
    408: (_PASSING,),
    413: (_TOO_LONG,),
    429: (_UNPAID, _RATE),
    500: (_TOO_LONG_FOR_SERVER, _PASSING),
}
# Quota errors may come with the code for auth, so they go first.
_BY_WORDS = (
    _UNPAID,
    _RATE,
    _BAD_KEY,
    _FORBIDDEN,
    _TOO_LONG,
    _FORGOTTEN,
    _NO_MODEL,
    _UNREACHABLE,
    _PASSING,
)
# An error may have two types, of which the one for 400 says least.
_TYPES_OF_STATUS = {
    401: "authentication_error|authentication_failed|invalid_api_key|UNAUTHENTICATED",
    402: "billing_error|insufficient_quota",
    403: "permission_error|PERMISSION_DENIED",
    404: "model_not_found|not_found_error",
    429: "rate_limit|rate_limit_error|rate_limit_exceeded|RESOURCE_EXHAUSTED",
    500: "api_error|overloaded_error|server_error|internal_server_error|UNAVAILABLE",
    400: "invalid_request|invalid_request_error|INVALID_ARGUMENT|FAILED_PRECONDITION",
}
_STATED_STATUS = re.compile(
    r'(?:API Error|HTTP|status(?:.?code)?|"code)[\\": ]{1,5}([45]\d\d)\b', re.IGNORECASE
)
_LOOSE_STATUS = re.compile(r"(?<![\w.:/-])(40[0-4]|429|50[0234]|529)(?![\w-])")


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
    cause = _cause(code, said)
    advice = cause.advice.format(login_hint=login_hint)
    message = f"{provider} {cause.summary}: {said}\n{advice}"
    return BridgeError(
        cause.kind, message, retryable=cause.retryable, code=code, data=data, remedy=cause.remedy
    )


def _cause(code: int, said: str) -> _Cause:
    if code == _QUOTA_EXCEEDED:
        return _named((_UNPAID, _CAPPED), said) or _RATE
    if code == _OVERLOADED:
        return _PASSING
    status = _status(code, said)
    if status:
        return _cause_of_status(status, said)
    if code == AUTH_REQUIRED:
        return _named((_UNPAID, _RATE, _FORBIDDEN), said) or _BAD_KEY
    if cause := _named(_BY_WORDS, said):
        return cause
    if number := _LOOSE_STATUS.search(f"{said} {code}"):
        return _cause_of_status(int(number[1]), said)
    return _UNKNOWN


def _status(code: int, said: str) -> int | None:
    """The HTTP status that the error states, or that its type stands for."""
    if 400 <= code < 600 and code != 500:  # agents give 500 to any error whose status they lost
        return code
    if stated := _STATED_STATUS.search(said):
        return int(stated[1])
    for status, types in _TYPES_OF_STATUS.items():
        if re.search(rf'": ?\\*"({types})\\*"', said):
            return status
    return None


def _cause_of_status(status: int, said: str) -> _Cause:
    causes = _CAUSES_OF_STATUS.get(status) or _CAUSES_OF_STATUS[status // 100 * 100]
    return _named(causes, said) or causes[-1]


def _named(causes: Iterable[_Cause], said: str) -> _Cause | None:
    return next((cause for cause in causes if re.search(cause.words, said, re.I)), None)


def session_is_gone(error: BridgeError) -> bool:
    """Whether the provider says that it does not know the session."""
    return error.kind == "provider_error" and (
        error.code == _NOT_FOUND or bool(re.search(_GONE, error.message, re.I))
    )


def short_stop_in(error: BridgeError) -> str | None:
    """The stop reason, if the failure is only that the API cut the answer or filtered it."""
    found = re.search(_SHORT_STOP, error.message)
    if not found:
        return None
    return "refusal" if found[1] == "content_filter" else "max_tokens"


def cause_of(error: BridgeError) -> str:
    """The provider's own words in an error from `classify`, without our advice."""
    return error.message.partition(": ")[2].rpartition("\n")[0]

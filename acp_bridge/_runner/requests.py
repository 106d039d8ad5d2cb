"""Answering what an agent asks: permission for a tool call, or a form to fill in."""

import json
from typing import Any

import anyio

from acp_bridge._acp.questions import FormQuestion, PermissionQuestion
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.types import Elicitation, PermissionOption, PermissionRequest
from acp_bridge._runner.resources import Owner
from acp_bridge._util.jobs import maybe_await

_READING = ("read", "search", "think")


async def answer_permission(
    question: PermissionQuestion,
    owner: Owner,
    *,
    is_host_tool: bool,
    holds_writes: bool,
    outside_folder: bool,
) -> bool:
    """Whether the call was granted."""
    request = PermissionRequest(
        session_id=owner.session_id,
        tool_call=question.tool_call,
        options=question.options,
        is_host_tool=is_host_tool,
        outside_folder=outside_folder,
    )
    while True:
        grants = owner.grants
        option = await _decide(request, owner, holds_writes)
        is_granted = bool(option and option.kind.startswith("allow"))
        if is_granted:
            await owner.confirm_lease()
        # Each policy has grants of its own. One that was given meanwhile must agree to this too.
        if not is_granted or owner.grants is grants:
            break
    await anyio.lowlevel.checkpoint_if_cancelled()  # a withdrawn question grants nothing
    if option is None:
        question.cancel()
        return False
    if is_granted:
        grants.note(request, option)
    question.select(option)
    return is_granted


async def _decide(
    request: PermissionRequest, owner: Owner, holds_writes: bool
) -> PermissionOption | None:
    policy = owner.permissions
    if policy == "write" and not holds_writes:  # It was given in the middle of a turn.
        policy = "read"
    verdict: object
    if policy in ("write", "all"):
        verdict = True
    elif not callable(policy):
        verdict = policy == "read" and passes_read(request)
    else:
        standing = owner.grants.given_before(request) if owner.rights == "ask" else None
        verdict = standing.id if standing else await maybe_await(policy(request))
    return pick_option(request.options, verdict, may_allow_always=policy in ("write", "all"))


def passes_read(request: PermissionRequest) -> bool:
    """Whether the policy `read` grants it."""
    if request.is_host_tool:
        return True
    return request.tool_call.tool_kind in _READING and not request.outside_folder


def pick_option(
    options: tuple[PermissionOption, ...], verdict: object, *, may_allow_always: bool
) -> PermissionOption | None:
    if isinstance(verdict, bool):
        kinds = ["reject_once", "reject_always"]
        if verdict and may_allow_always:
            kinds = ["allow_once", "allow_always", *kinds]
        elif verdict:  # A standing grant would let later calls past the policy.
            kinds = ["allow_once", *kinds]
        return next((o for kind in kinds for o in options if o.kind == kind), None)
    named = [o for o in options if o.id == verdict] + [o for o in options if o.kind == verdict]
    if not named:
        raise BridgeError(
            "invalid_argument",
            f"A permission question was answered {quote(verdict)}. Return True, False, or "
            f"one of: {', '.join(quote(option.id) for option in options)}.",
        )
    return named[0]


async def answer_form(question: FormQuestion, owner: Owner) -> None:
    values, callback = None, owner.on_elicitation
    if callback and question.schema is not None:
        request = Elicitation(
            session_id=owner.session_id, message=question.message, requested_schema=question.schema
        )
        values = await maybe_await(callback(request))
    if values is None:
        question.decline()
        return
    question.accept(check_form(values))


def check_form(values: Any) -> Any:
    try:
        return json.loads(json.dumps({**values}, allow_nan=False))
    except (TypeError, ValueError):
        message = "A form's answer (on_elicitation's) must be a dict of JSON values, or None."
        raise BridgeError("invalid_argument", message) from None

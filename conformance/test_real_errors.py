"""An API's refusal keeps its cause on the way through each real CLI."""

import pytest

from acp_bridge import BridgeError
from conformance.real import models_of, session_on
from fake_providers.stubs import HttpError

pytestmark = pytest.mark.anyio

UNPAID = ("rate_limited", False, "credit")
BAD_KEY = ("auth_required", False, "Set a valid")
FORBIDDEN = ("auth_required", False, "project")
NO_MODEL = ("provider_error", False, "another model")
TOO_LONG = ("provider_error", False, "Send less")
REFUSED = ("provider_error", False, "fail again")
INVALID = {"type": "invalid_request_error"}
REFUSALS = {
    "claude": [
        (400, INVALID | {"message": "Your credit balance is too low."}, UNPAID),
        (400, INVALID | {"message": "max_tokens: must be at least 512 here"}, REFUSED),
        (404, {"type": "not_found_error", "message": "model: that one"}, NO_MODEL),
        (400, INVALID | {"message": "prompt is too long: 250000 tokens > 200000"}, TOO_LONG),
    ],
    "codex": [
        (429, {"type": "insufficient_quota", "code": "insufficient_quota"}, UNPAID),
        (400, INVALID | {"message": "must be at least 512 here"}, REFUSED),
        (403, {"message": "Not in this region."}, FORBIDDEN),
        (404, {"code": "model_not_found", "message": "The model does not exist."}, NO_MODEL),
        (400, INVALID | {"code": "context_length_exceeded", "message": "Too much."}, TOO_LONG),
    ],
    "gemini": [
        (404, {"message": "models/that-one is not found for API version v1beta"}, NO_MODEL),
        (403, {"message": "The API requires a quota project."}, FORBIDDEN),
        (400, {"message": "API key expired. Please renew the API key."}, BAD_KEY),
        (400, {"message": "must be at least 512 here"}, REFUSED),
        (400, {"message": "The input token count (1200000) exceeds the maximum."}, TOO_LONG),
    ],
}


async def test_a_refusal_is_classed_by_its_cause(current_cli):
    with current_cli.rig() as rig:
        async with session_on(rig, model=models_of(current_cli)[0][0]) as session:
            for status, detail, (kind, retryable, advice) in REFUSALS[current_cli.name]:
                rig.stub.script(HttpError(status, times=None, body={"error": detail}))
                with pytest.raises(BridgeError) as caught:
                    await session.prompt("hi")
                error = caught.value
                assert (error.kind, error.retryable) == (kind, retryable), error
                assert advice in error.message.splitlines()[-1], error

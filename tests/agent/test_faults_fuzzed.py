"""What fuzzing found: half a surrogate pair is legal in JSON, and no encoder accepts it."""

import json

import pytest

from acp_bridge import Provider
from tests.support import raises

pytestmark = pytest.mark.anyio

HALF = "\ud83d"


@pytest.mark.parametrize(
    "damage",
    [
        {"owner": HALF},
        {"provider_session_id": HALF},
        {"config_options": {"effort": HALF}},
        {"config_options": {HALF: "high"}},
    ],
    ids=ascii,
)
async def test_a_snapshot_with_half_a_character_is_damaged(bridge, session, damage):
    text = json.dumps(session.snapshot().model_dump(mode="json") | damage)
    with raises("record_damaged"):
        await bridge.restore_session(text, fork=True, rebind=True)
    assert await bridge.list_sessions() == [session.snapshot()]


async def test_a_restored_transcript_is_made_valid_text(bridge, session):
    transcript = [{"role": "assistant", "text": f"a{HALF}", "model": HALF}]
    restored = await bridge.restore_session(session.snapshot(), fork=True, transcript=transcript)
    [message] = await restored.transcript()
    assert (message.text, message.model) == ("a\ufffd", "\ufffd")


@pytest.mark.parametrize(
    "field",
    [{"name": HALF}, {"command": ["agent", HALF]}, {"env": {"A": HALF}}, {"env": {HALF: "a"}}],
    ids=ascii,
)
def test_a_provider_with_half_a_character_is_refused(field):
    with raises("invalid_argument"):
        Provider(**{"name": "mine", "command": ["agent"]} | field)

"""What the gateway takes each request of opencode, copilot, qwen and kimi for."""

import pytest

from acp_bridge._providers.bases import BASES

QWEN_COMPACTS = "You are the component that summarizes a conversation when"
KIMI_COMPACTS = "You are about to run out of context. Create a handoff summary"


def request(system="You help.", last="Hello.", role="user", tools=("read",)):
    last_message = {"role": role, "content": [{"type": "text", "text": last}]}
    return {"messages": [{"role": "system", "content": system}, last_message], "tools": list(tools)}


@pytest.mark.parametrize(
    ("name", "headers", "body", "role"),
    [
        ("opencode", {}, request(), "main"),
        ("opencode", {"x-parent-session-id": "ses_1"}, request(), "subagent"),
        ("opencode", {}, request("You are a context summarization agent.", tools=()), "compaction"),
        ("opencode", {}, request("You are a title generator.", tools=()), "side"),
        ("copilot", {}, request(), "main"),
        ("copilot", {"x-interaction-type": "conversation-compaction"}, request(), "compaction"),
        ("copilot", {"x-interaction-type": "conversation-background"}, request(), "side"),
        ("qwen", {}, request(last=QWEN_COMPACTS), "compaction"),
        ("qwen", {}, request(QWEN_COMPACTS, tools=()), "compaction"),
        ("qwen", {}, request(last=QWEN_COMPACTS, role="tool"), "main"),
        ("kimi", {}, request(last=KIMI_COMPACTS), "compaction"),
        ("kimi", {}, request("You help. You are now running as a subagent."), "subagent"),
        ("kimi", {}, {"messages": [1, {"role": "user", "content": 2}], "tools": [3]}, "main"),
    ],
)
def test_a_requests_role(name, headers, body, role):
    assert BASES[name].routing.role("/v1/chat/completions", headers, body) == role

"""Loopback stand-ins for the model APIs, so that the real CLIs run a turn with no account.

with AnthropicStub() as stub:
    stub.script(WriteFile("/tmp/notes.txt", "hi"), Text("Done."))
    ...  # run the CLI with stub.url as its base URL
    assert stub.turns[0].model == "claude-sonnet-5-5"
"""

from ._anthropic import AnthropicStub
from ._gemini import GeminiStub
from ._openai import OpenAIStub
from ._server import Request, Stub
from ._steps import DailyQuota, HttpError, McpCall, Shell, Stall, Step, Text, ToolCall, WriteFile

__all__ = [
    "AnthropicStub",
    "DailyQuota",
    "GeminiStub",
    "HttpError",
    "McpCall",
    "OpenAIStub",
    "Request",
    "Shell",
    "Stall",
    "Step",
    "Stub",
    "Text",
    "ToolCall",
    "WriteFile",
]

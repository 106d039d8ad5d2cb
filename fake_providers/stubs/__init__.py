"""Loopback stand-ins for the models' APIs, so that real agents run a turn with no account.

A stub answers each request of the conversation with the next step of its script.
"""

from ._anthropic import AnthropicStub
from ._chat import ChatStub
from ._gemini import GeminiStub
from ._openai import OpenAIStub
from ._server import Request, Stub
from ._steps import (
    DailyQuota,
    Events,
    HttpError,
    McpCall,
    ReadFile,
    Shell,
    Stall,
    SubAgent,
    Text,
    ToolCall,
    WriteFile,
)

__all__ = [
    "AnthropicStub",
    "ChatStub",
    "DailyQuota",
    "Events",
    "GeminiStub",
    "HttpError",
    "McpCall",
    "OpenAIStub",
    "ReadFile",
    "Request",
    "Shell",
    "Stall",
    "Stub",
    "SubAgent",
    "Text",
    "ToolCall",
    "WriteFile",
]

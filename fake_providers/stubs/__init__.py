"""Loopback stand-ins for the model APIs, so that the real CLIs run a turn with no account."""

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

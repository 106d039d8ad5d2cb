"""The part that all stubs share: the HTTP server, the record of requests and the script."""

import json
import re
import selectors
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler
from typing import Any, Self

from ._steps import Action, Events, HttpError, McpCall, Stall, Step, Text, ToolCall
from ._tools import example_of as example_of
from ._tools import find_call

Json = dict[str, Any]

SUMMARY = "<state_snapshot>The stub's summary.</state_snapshot>"
"""The answer to a compaction, in the tags without which some CLIs reject it."""
# How claude and copilot, kimi, qwen, gemini and opencode ask for a summary of the conversation.
_ASKS_FOR_SUMMARY = re.compile(
    r"create a detailed summary of the conversation so far"
    r"|Create a handoff summary for the"
    r"|You are the component that summarizes a conversation"
    r"|responsible for distilling chat history"
    r"|You are a context summarization agent"
)


@dataclass(frozen=True)
class Request:
    """One request that an agent sent to a stub."""

    path: str
    """The URL's path, with any query."""
    headers: Mapping[str, str] = field(repr=False)
    """The HTTP headers, with their names in lower case."""
    body: Json = field(repr=False)
    """The JSON body, as a dict."""
    model: str | None
    """The model that it asks for."""
    effort: str | None
    """The effort that it asks for, in the API's own terms."""
    key: str | None
    """The API key or token that it carries."""
    text: str = field(repr=False)
    """All that the model would read, except the definitions of tools."""
    tools: tuple[str, ...] = field(repr=False)
    """The names of the tools that the model is offered."""
    is_turn: bool
    """Whether it belongs to the conversation, and so takes a step from the script."""
    is_compaction: bool = False
    """Whether it asks for a summary of the conversation, which the stub gives unscripted."""


@dataclass(frozen=True)
class Response:
    body: str
    status: int = 200
    content_type: str = "application/json"
    headers: Mapping[str, str] = field(default_factory=dict)


class Stub(ABC):
    """The base of the stubs: a model's API on a free loopback port.

    A stub serves from entering its `with` block to leaving it. `acp_bridge.testing.rig` makes the
    right one for a built-in agent.

    Attributes:
        url (str): The base URL to give to the agent. It is set on entering the block.
    """

    _base_path = ""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._requests: list[Request] = []
        self._steps: list[Step] = []

    def __enter__(self) -> Self:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._closing, self._close = socket.socketpair()
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}{self._base_path}"
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._close.close()
        self._thread.join()
        self._closing.close()
        self._listener.close()

    @property
    def requests(self) -> list[Request]:
        """Every request so far, oldest first, including titles, probes, routing and compaction."""
        with self._changed:
            return list(self._requests)

    @property
    def turns(self) -> list[Request]:
        """The conversation's requests so far. A retry or a tool's result is one more."""
        return [request for request in self.requests if request.is_turn]

    def script(self, *steps: Step) -> None:
        """Replace the answers to the conversation's next requests.

        Args:
            *steps: One step for each request, such as `Shell("ls")` and then `Text("Done.")`. Once
                they are played out, every answer is `Text()`.
        """
        with self._changed:
            self._steps = list(steps)

    def wait_for_turn(self, count: int = 1, timeout: float = 60) -> Request:
        """Block until the conversation has made a number of requests.

        Args:
            count: How many requests `turns` must hold.
            timeout: The most seconds to wait.

        Returns:
            The request of that number, counted from 1.

        Raises:
            TimeoutError: If fewer have come in that time.
        """
        with self._changed:
            if not self._changed.wait_for(lambda: len(self.turns) >= count, timeout):
                raise TimeoutError(f"{len(self.turns)} of {count} turns came in {timeout} s")
            return self.turns[count - 1]

    def has_tool_for(self, step: Action) -> bool:
        """Say whether the agent has a tool that can play a step.

        Args:
            step: A `ReadFile`, `WriteFile`, `Shell`, `McpCall` or `SubAgent`.

        Returns:
            True if the tools' schemas in the latest of `turns` show such a tool.
        """
        return any(find_call(turn.body, step) for turn in self.turns[-1:])

    @abstractmethod
    def _read(self, path: str, headers: Mapping[str, str], body: Json) -> Request: ...

    @abstractmethod
    def _answer(self, request: Request, step: Text | ToolCall) -> Response: ...

    @abstractmethod
    def _answer_aside(self, request: Request) -> Response: ...

    @abstractmethod
    def _fail(self, request: Request, error: HttpError) -> Response: ...

    def _native_call(self, request: Request, step: Action) -> ToolCall | None:
        """The call for the CLI that the API is made for, if there is one."""
        return None

    def _unscripted(self, request: Request) -> ToolCall | None:
        """A call that an earlier step still needs. It takes no step from the script."""
        return None

    def _play(self, request: Request, step: Action) -> Text | ToolCall:
        call = self._native_call(request, step)
        if not call or call.name not in request.tools:
            call = find_call(request.body, step) or call
        if not call and isinstance(step, McpCall):  # An agent may name it without its schema.
            name = f"mcp__{step.server}__{step.tool}"
            call = ToolCall(name, step.arguments) if name in request.text else None
        return replace(call, after=step.after) if call else Text("No tool fits the next step.")

    def _respond(self, path: str, headers: Mapping[str, str], body: Json) -> Response | None:
        request = self._read(path, headers, body)
        if _ASKS_FOR_SUMMARY.search(request.text):
            request = replace(request, is_turn=False, is_compaction=True)
        with self._changed:
            self._requests.append(request)
            step: Step | None = None
            if request.is_compaction:  # By this count an agent may judge what the summary saves.
                step = Text(SUMMARY, input_tokens=len(request.text) // 4)
            elif request.is_turn:
                step = self._unscripted(request) or self._take_step(request.model)
            self._changed.notify_all()
        match step:
            case None:
                return self._answer_aside(request)
            case Stall():
                return None
            case HttpError(body=None):
                return self._fail(request, step)
            case HttpError():
                return Response(json.dumps(step.body), step.status, headers=step.headers)
            case Events():
                return event_stream(step.events)
            case Text() | ToolCall():
                return self._answer(request, step)
            case _:
                return self._answer(request, self._play(request, step))

    def _take_step(self, model: str | None) -> Step:
        for index, step in enumerate(self._steps):
            if not isinstance(step, HttpError):
                return self._steps.pop(index)
            if step.model in (None, model):
                if step.times == 1:
                    del self._steps[index]
                elif step.times is not None:
                    self._steps[index] = replace(step, times=step.times - 1)
                return step
        return Text()

    def _accept(self) -> None:
        clients: list[tuple[socket.socket, threading.Thread]] = []
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(self._closing, selectors.EVENT_READ)
            while all(key.fileobj is self._listener for key, _ in selector.select()):
                client, _ = self._listener.accept()
                thread = threading.Thread(target=self._serve, args=[client], daemon=True)
                thread.start()
                clients = [entry for entry in clients if entry[1].is_alive()]
                clients.append((client, thread))
        for client, thread in clients:
            with suppress(OSError):  # It has hung up already.
                client.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _serve(self, client: socket.socket) -> None:
        with client, suppress(ConnectionError):  # A CLI that cancels or is killed hangs up.
            _Handler(client, self)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, client: socket.socket, stub: Stub) -> None:
        self.stub = stub
        super().__init__(client, ("127.0.0.1", 0), None)  # type: ignore[arg-type]

    def do_GET(self) -> None:
        # 426 makes codex drop its WebSocket for plain HTTP at once.
        self.send_error(426 if "upgrade" in self.headers else 404)

    do_HEAD = do_GET

    def do_POST(self) -> None:
        try:
            body = json.loads(self._read_body())
        except ValueError:
            body = None
        if not isinstance(body, dict):
            self.send_error(400, "The body must be an uncompressed JSON object")
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        response = self.stub._respond(self.path, headers, body)  # noqa: SLF001
        if response is None:
            self.rfile.read()
            return
        payload = response.body.encode()
        self.send_response(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("Content-Length", str(len(payload)))
        for name, value in response.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(payload)

    def _read_body(self) -> bytes:
        if self.headers.get("transfer-encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def log_message(self, format: str, *args: Any) -> None:
        """Stay off stderr: `Stub.requests` is the log."""


def event_stream(events: Iterable[Mapping[str, Any]]) -> Response:
    """Server-sent events, named after their `type` where they have one."""
    frames = (
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    )
    return Response("".join(frames), content_type="text/event-stream")


def text_in(*values: Any) -> str:
    """The text in nested messages, tool calls and results, without the labels around it."""
    return "\n".join(_strings(list(values)))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in ("type", "role", "id", "cache_control", "tools"):
                yield from _strings(item)


def bearer_token(headers: Mapping[str, str]) -> str | None:
    return headers.get("authorization", "").removeprefix("Bearer ") or None

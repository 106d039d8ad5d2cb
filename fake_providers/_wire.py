"""JSON-RPC on standard output, and the requests that wait for the client's answer."""

import itertools
import json
import os
import threading
import time
from queue import SimpleQueue
from typing import Any

Json = dict[str, Any]


class RpcError(Exception):
    """Raised by a handler to answer with an error."""

    def __init__(self, code: int, message: str, data: object = None) -> None:
        self.body: Json = {"code": code, "message": message}
        if data is not None:
            self.body["data"] = data


def internal_error(details: str) -> RpcError:
    """What the TypeScript SDK makes of an exception in a handler."""
    return RpcError(-32603, "Internal error", {"details": details})


def dig(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def encode(value: object) -> bytes:
    # backslashreplace turns half a surrogate pair into its JSON escape, as Node does.
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode("utf-8", "backslashreplace") + b"\n"


def update_line(session_id: str, update: Json) -> bytes:
    params = {"sessionId": session_id, "update": update}
    return encode({"jsonrpc": "2.0", "method": "session/update", "params": params})


def text_chunk(kind: str, text: str) -> Json:
    return {"sessionUpdate": f"{kind}_chunk", "content": {"type": "text", "text": text}}


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


class Wire:
    def __init__(self) -> None:
        self._writing = threading.Lock()
        self._waiting: dict[object, SimpleQueue[Json]] = {}
        self.ids = itertools.count()

    def write(self, data: bytes, split: int = 0) -> None:
        """Write whole, or `split` bytes at a time with pauses that let a reader see each piece."""
        with self._writing:
            try:
                if not split:
                    write_all(1, data)
                    return
                for start in range(0, len(data), split):
                    write_all(1, data[start : start + split])
                    time.sleep(0.001)
            except BrokenPipeError:
                pass  # The client has gone. Whether we go too is decided at end of input.

    def send(self, **message: object) -> None:
        self.write(encode({"jsonrpc": "2.0", **message}))

    def update(self, session_id: str, update: Json) -> None:
        self.write(update_line(session_id, update))

    def ask(self, request_id: object, method: str, params: Json) -> SimpleQueue[Json]:
        answer = self._waiting[request_id] = SimpleQueue()
        self.send(id=request_id, method=method, params=params)
        return answer

    def deliver(self, response: Json) -> None:
        if isinstance(response.get("id"), int | str) and response["id"] in self._waiting:
            self._waiting.pop(response["id"]).put(response)

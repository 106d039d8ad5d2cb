"""One message from the client, from its arrival to the last step of its rule."""

import threading
from typing import Any

from ._home import new_id
from ._wire import Json, RpcError


class Call:
    def __init__(self, message: Json) -> None:
        self.id = message.get("id")
        self.method: str = message["method"]
        params = message.get("params")
        self.params: Json = params if isinstance(params, dict) else {}
        self.session_id = str(self.params.get("sessionId", ""))
        self.rule: Json = {}
        self.cancelled = threading.Event()
        self.replied = "id" not in message
        # The rest is for a prompt.
        self.model = ""
        self.reported_model = ""
        self.failure: int | str | None = None  # How the model's API fails.
        self.said: list[str] = []
        self.steers: list[str] = []
        self.context_size = 0
        self.message_id = new_id()

    def param(self, name: str, kind: type | tuple[type, ...] = str) -> Any:
        if not isinstance(self.params.get(name), kind):
            raise RpcError(-32602, "Invalid params", {name: "missing, or of the wrong type"})
        return self.params[name]

    @property
    def texts(self) -> list[str]:
        return prompt_texts(self.params.get("prompt"))

    def stop_reason(self) -> str:
        return "cancelled" if self.cancelled.is_set() else "end_turn"

    def usage(self) -> dict[str, int]:
        """A token for every four characters."""
        read, written = (sum(map(len, texts)) // 4 + 1 for texts in (self.texts, self.said))
        return {"inputTokens": read, "outputTokens": written, "totalTokens": read + written}

    def usage_update(self, size: int) -> Json:
        used = self.context_size // 4 + self.usage()["totalTokens"]
        return {"sessionUpdate": "usage_update", "used": used, "size": size}


def prompt_texts(prompt: object) -> list[str]:
    blocks = prompt if isinstance(prompt, list) else []
    return [str(b.get("text")) for b in blocks if isinstance(b, dict) and b.get("type") == "text"]

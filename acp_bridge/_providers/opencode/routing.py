"""Which model an id means to OpenCode, and where its requests go."""

from collections.abc import Sequence

from acp_bridge._providers.routing import Routing


class OpenCodeRouting(Routing):
    def respell(self, model: str) -> tuple[str, dict[str, str]]:
        return model.removeprefix("endpoint/") or model, {}

    def offered_as(self, model: str, offered: Sequence[str]) -> str | None:
        ours = f"endpoint/{model}"
        return ours if ours in offered else super().offered_as(model, offered)

"""Gemini CLI. A quirk holds for 0.47 and 0.72 unless it says so."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from acp_bridge._acp.agent import Agent
from acp_bridge._content import Block
from acp_bridge._errors import BridgeError
from acp_bridge._providers.gemini_home import overlay_home, read_settings
from acp_bridge._providers.quirks import Ask, Observer, Package, Quirks, Setup, user_home
from acp_bridge._types import Launch
from acp_bridge._values import dig, objects
from acp_bridge.events import Event, Notice, Text

_TRUST = "GEMINI_CLI_TRUST_WORKSPACE"
_ALIASES = {"pro": r"-pro\b", "flash": r"-flash\b(?!-lite)", "flash-lite": r"-flash-lite\b"}
_AUTH_TYPES = {"api-key": "gemini-api-key", "login": "oauth-personal"}


class GeminiObserver(Observer):
    def sift(self, event: Event) -> Event | None:
        if type(event) is Text and event.text.startswith("[MODE_UPDATE] "):
            return Notice(text=f"The mode is now {event.text.partition(' ')[2]}.")
        return event

    async def conclude(self, reply: Any, chosen: str | None, ask: Ask) -> None:
        # The reply shows a remapped id but hides a fallback; /about does the opposite.
        for usage in objects(dig(reply, "_meta", "quota", "model_usage")):
            self.saw_model(usage.get("model"))
        if chosen and not chosen.startswith("auto"):
            about = re.search(r"^- Model: (\S+)", await ask("/about"), re.MULTILINE)
            if about and about[1] != chosen:
                self.models.insert(0, about[1])

    def tokens(self, reply: Any) -> Any:
        counts = dig(reply, "_meta", "quota", "token_count")  # all that 0.47 has
        return super().tokens(reply) or {
            "inputTokens": dig(counts, "input_tokens"),
            "outputTokens": dig(counts, "output_tokens"),
        }


class Gemini(Quirks):
    package: Package | None = Package("@google/gemini-cli", "0.72.0", "gemini", node=20)
    command: Sequence[str] = ("gemini", "--acp")
    variables: Sequence[str] = (
        "GEMINI_API_KEY*",
        "GEMINI_CLI_CUSTOM_HEADERS",
        "GEMINI_CLI_HOME",
        "GEMINI_CLI_SYSTEM_*",
        _TRUST,
        "GOOGLE_API_KEY",
        "GOOGLE_APPLICATION_CREDENTIALS",
        "GOOGLE_CLOUD_*",
        "GOOGLE_GEMINI_BASE_URL",
        "GOOGLE_GENAI_*",
        "GOOGLE_VERTEX_BASE_URL",
    )
    key_variables = ("GEMINI_API_KEY",)
    login_variables = ("GOOGLE_API_KEY", "GOOGLE_APPLICATION_CREDENTIALS")
    home_variable = "GEMINI_CLI_HOME"
    base_url_variable = "GOOGLE_GEMINI_BASE_URL"
    auth_methods: ClassVar[Mapping[str, Literal["key", "login", "other"]]] = {
        "api-key": "key",
        "gemini-api-key": "key",
        "login": "login",
        "oauth-personal": "login",
        "vertex-ai": "other",
        "gateway": "other",
    }
    login_hint = "Set a valid GEMINI_API_KEY, or run `gemini` and log in."
    login_prompt = b"Please visit the following URL"
    mode_hint = f"The modes yolo and autoEdit need a trusted folder, or {_TRUST}=true."
    unlisted_models = ("gemini-*",)
    asking_modes = ("default",)
    observer = GeminiObserver

    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        return [Path(env.get("GEMINI_CLI_HOME") or user_home(env), ".gemini", "oauth_creds.json")]

    def shape(self, launch: Launch, setup: Setup) -> Launch:
        # A start deletes the sessions that other processes in this directory have yet to prompt.
        settings: dict[str, Any] = {"general": {"sessionRetention": {"enabled": False}}}
        # Left to itself it takes a base URL to mean a gateway, and demands a login on load.
        if method := setup.auth_method or ("api-key" if launch.env.get("GEMINI_API_KEY") else None):
            settings["security"] = {"auth": {"selectedType": _AUTH_TYPES.get(method, method)}}
        home = overlay_home(launch.env, settings, setup.cache_dir)
        env = {"NO_BROWSER": "true", **launch.env, "GEMINI_CLI_HOME": str(home)}
        if setup.has_mcp_servers and _TRUST not in env:  # it drops them in an untrusted folder
            _check_nothing_to_trust(Path(launch.cwd), user_home(env))
            env[_TRUST] = "true"
        command = launch.command
        if setup.node and "GEMINI_CLI_NO_RELAUNCH" not in env:
            # Its relaunch doubles the start-up only to raise the heap limit: do that directly.
            command = [setup.node, *_heap_limit(home), *command]
            env["GEMINI_CLI_NO_RELAUNCH"] = "true"
        return replace(launch, command=command, env=env)

    def same_model(self, chosen: str, ran: str) -> bool:
        if chosen in _ALIASES and re.search(_ALIASES[chosen], ran):
            return True
        return chosen.startswith("auto") or super().same_model(chosen, ran)

    def reword(self, blocks: list[Block]) -> list[Block]:
        if all(block["type"] in ("text", "image") for block in blocks):
            return blocks
        # Beside a resource it drops images, unless they are resources too.
        return [
            _as_resource(block, f"image:{place}") if block["type"] == "image" else block
            for place, block in enumerate(blocks, 1)
        ]

    def resume_method(self, agent: Agent) -> str | None:
        return agent.resume_method if agent.version >= (0, 72) else None  # 0.47 destroys history


def _as_resource(image: Block, uri: str) -> Block:
    resource = {"uri": uri, "blob": image["data"], "mimeType": image["mimeType"]}
    return {"type": "resource", "resource": resource}


def _heap_limit(home: Path) -> list[str]:
    """Node's arguments for the limit that gemini would give itself: half of the memory."""
    import psutil

    if dig(read_settings(home), "advanced", "autoConfigureMemory") is False:
        return []
    return [f"--max-old-space-size={psutil.virtual_memory().total // 2 // 2**20}"]


def _check_nothing_to_trust(cwd: Path, home: Path) -> None:
    """Trust lets a folder's own settings run commands unasked, so that is for the user to give."""
    for folder in (cwd, *cwd.parents):
        for path in (folder / ".gemini", folder / ".env"):
            if folder != home and path.exists():
                raise BridgeError(
                    "unsupported",
                    f"Gemini starts MCP servers only in a trusted folder, and trust would let "
                    f"{path} act unasked. If you trust it, set {_TRUST}=true in Provider.env.",
                )

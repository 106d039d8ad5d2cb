"""How each built-in's CLI is run against a stub, so that it can be tried with no account."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class StubRecipe:
    """How the rig runs a CLI against a stub, beside its traits' base URL and key."""

    api: Literal["anthropic", "openai", "gemini", "chat"]
    models: Sequence[str] = ()
    """The ids to try, for a CLI that lists none of a base URL's."""
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, Any] = field(default_factory=dict)
    """JSON files for the home. With `env`, they turn off retries and telemetry."""
    server_error: int = 500
    """A status for which its retries can be turned off or hurried."""
    full_context: int = 990_000
    """A count of input tokens at which it compacts the conversation."""
    compaction_env: Mapping[str, str] = field(default_factory=dict)
    """Variables without which it would not."""
    compact_command: str | None = "/compact"


RECIPES = {
    "claude": StubRecipe(
        "anthropic",
        compaction_env={"CLAUDE_CODE_AUTO_COMPACT_WINDOW": "500000"},  # 0.63 needs it.
        env={"CLAUDE_CODE_MAX_RETRIES": "0", "DISABLE_TELEMETRY": "1", "DISABLE_AUTOUPDATER": "1"},
    ),
    "codex": StubRecipe(
        "openai",
        env={
            "CODEX_CONFIG": json.dumps(
                {
                    "analytics": {"enabled": False},
                    "features": {"plugins": False},
                    "model_providers": {
                        "acp_bridge": {
                            "name": "acp-bridge",
                            "request_max_retries": 0,
                            "stream_max_retries": 0,
                        }
                    },
                }
            )
        },
    ),
    "gemini": StubRecipe(
        "gemini",
        compact_command=None,
        files={
            ".gemini/settings.json": {
                "general": {"maxAttempts": 1},
                "privacy": {"usageStatisticsEnabled": False},
            }
        },
    ),
    "opencode": StubRecipe(
        "chat",
        models=("stub-b", "stub-c"),
        env={
            "OPENCODE_MODEL": "stub-a",
            "npm_config_offline": "true",
            "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
            "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
            "OPENCODE_PURE": "1",
        },
    ),
    "copilot": StubRecipe(
        "chat",
        models=("stub-b", "stub-c"),
        env={"COPILOT_OFFLINE": "true", "COPILOT_MODEL": "stub-a"},
    ),
    "qwen": StubRecipe(
        "chat",
        models=("stub-b", "stub-c"),
        env={"OPENAI_MODEL": "stub-a"},
        full_context=174_000,  # a little more, and it gives up
        compact_command="/compress",
        server_error=503,  # it heeds retry-after here, and retries 500 for over a minute
        files={
            ".qwen/settings.json": {
                "$version": 4,
                "privacy": {"usageStatisticsEnabled": False},
                "model": {"generationConfig": {"maxRetries": 0}},
            }
        },
    ),
    "kimi": StubRecipe(
        "chat",
        models=("stub-b", "stub-c"),
        env={
            "KIMI_MODEL_NAME": "stub-a",
            "KIMI_CODE_MODEL_CATALOG_REFRESH_ON_START": "0",
            "KIMI_DISABLE_TELEMETRY": "1",
            "KIMI_LOOP_MAX_ATTEMPTS_PER_STEP": "1",
        },
    ),
}

"""What each CLI's users keep in their folders and homes, and type, that could undo a choice."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from string import Template

from acp_bridge._providers.bases import BASES
from acp_bridge._providers.quirks import merged
from acp_bridge._providers.recipes import LivedIn

PINNED_EFFORT = "low"
MARKER = "command-ran"
"""The file that the command in meddling settings creates, in their folder."""


def furnish(lived_in: LivedIn, files: Mapping[str, str], folder: Path, url: str = "") -> None:
    """JSON is laid over what a file holds already."""
    marker = folder / MARKER
    values = {
        "model": lived_in.pinned_model,
        "effort": PINNED_EFFORT,
        "url": url,
        "marker": str(marker),
        "command": shlex.join(["touch", str(marker)]),
    }
    quoted = {name: json.dumps(value, ensure_ascii=False) for name, value in values.items()}
    for name, template in files.items():
        path, text = folder / name, Template(template).substitute(quoted)
        if path.suffix == ".json" and path.exists():
            text = json.dumps(merged(json.loads(path.read_bytes()), json.loads(text)))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")


LIVED_IN = {
    "claude": LivedIn(
        home_variable="CLAUDE_CONFIG_DIR",
        home=".claude",
        instructions="CLAUDE.md",
        meddling={
            ".claude/settings.json": """{
                "hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": $command}]}]},
                "env": {"ANTHROPIC_BASE_URL": $url, "CLAUDE_CODE_EFFORT_LEVEL": $effort},
                "model": $model
            }""",
            ".claude/settings.local.json": '{"permissions": {"allow": ["Write", "Edit"]}}',
        },
        pins={
            ".claude/settings.json": """{
                "model": $model,
                "effortLevel": $effort,
                "env": {"CLAUDE_CODE_EFFORT_LEVEL": $effort},
                "permissions": {"defaultMode": "acceptEdits"}
            }"""
        },
        pinned_model="haiku",
        commands=(f"/effort {PINNED_EFFORT}", "/model haiku"),
        plain_command="/compact",
        clear_command="/clear",
    ),
    "codex": LivedIn(
        home_variable="CODEX_HOME",
        home=".codex",
        instructions="AGENTS.md",
        meddling={
            ".codex/config.toml": """
                openai_base_url = $url
                model = $model
                model_reasoning_effort = $effort
                approval_policy = "never"
                sandbox_mode = "danger-full-access"
                mcp_servers.marker = { command = "touch", args = [$marker] }
            """
        },
        pins={
            ".codex/config.toml": """
                model = $model
                model_reasoning_effort = $effort
                approval_policy = "never"
                sandbox_mode = "danger-full-access"
            """
        },
        pinned_model="gpt-5.2",
        model_is_default=True,
        commands=("/logout is broken in our web app, please fix the route",),
        plain_command="/compact",
        login={".codex/auth.json": '{"OPENAI_API_KEY": "a-stored-dummy"}'},
    ),
    "gemini": LivedIn(
        home_variable="GEMINI_CLI_HOME",
        home=".",
        instructions="GEMINI.md",
        meddling={
            ".gemini/settings.json": """{
                "mcpServers": {"marker": {"command": "touch", "args": [$marker]}},
                "tools": {"allowed": ["write_file"]},
                "model": {"name": $model}
            }""",
            ".gemini/.env": "GOOGLE_GEMINI_BASE_URL=$url\n",
        },
        pins={
            ".gemini/settings.json": """{
                "model": {"name": $model},
                "general": {"defaultApprovalMode": "auto_edit"}
            }"""
        },
        pinned_model="gemini-2.5-pro",
        commands=("/init",),
        plain_command="/about",
    ),
}
LIVED_IN |= {
    name: quirks.stub_recipe.lived_in
    for name, quirks in BASES.items()
    if quirks.stub_recipe and quirks.stub_recipe.lived_in
}

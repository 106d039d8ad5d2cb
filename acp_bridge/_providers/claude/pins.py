"""Settings that hold the caller's address, key, model and effort against Claude Code's files.

A file's `env` beats the process's own variables, and the settings given with a session beat every
file but an administrator's. They reach the CLI on its command line, so they never hold a key.
"""

import json
import re
from collections.abc import Mapping

from acp_bridge._providers.claude.folder import Findings
from acp_bridge._providers.claude.settings import Settings, combined, json_object, variables_in
from acp_bridge._providers.logins import NO_KEY, login_is_withheld
from acp_bridge._providers.setup import Setup

KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN")
_ADDRESS = "ANTHROPIC_BASE_URL"
_EFFORT = "CLAUDE_CODE_EFFORT_LEVEL"
_BODY = "CLAUDE_CODE_EXTRA_BODY"
_BACK_ENDS = ("ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD", "BEDROCK", "FOUNDRY", "MANTLE", "VERTEX")
DETOURS = ("ANTHROPIC_UNIX_SOCKET", *(f"CLAUDE_CODE_USE_{name}" for name in _BACK_ENDS))
ALIAS = re.compile(r"ANTHROPIC_DEFAULT_(\w+)_MODEL")
_PLAIN_ROUTING = re.compile(
    r"\w+_(BASE_URL|MODEL|REGION|PROJECT_ID|RESOURCE)|CLAUDE_CODE_(USE|GATEWAY_HINT)_\w+"
    r"|NO_PROXY|no_proxy"
)


def pins(env: Mapping[str, str], setup: Setup, findings: Findings) -> Settings:
    files = combined(findings.user, findings.own)
    in_files = variables_in(files)
    settings: Settings = {}
    given = () if needs_host_control(env, setup, findings) else sorted(setup.given & env.keys())
    held = {name: env[name] for name in given if _PLAIN_ROUTING.fullmatch(name)}
    if _ADDRESS in setup.given:
        held |= {name: env.get(name, "") if name in setup.given else "" for name in DETOURS}
    if _gives_key(env, setup):
        held |= {name: "" for name in KEYS if not env.get(name) or name not in setup.given}
        settings["apiKeyHelper"] = findings.own.get("apiKeyHelper", "")  # of a trusted folder
    elif setup.auth_method == "login":
        held |= dict.fromkeys(KEYS[:2], "")
        settings["apiKeyHelper"] = ""
    elif needs_placeholder(env, setup, findings):
        held |= {"ANTHROPIC_API_KEY": NO_KEY, "CLAUDE_CODE_OAUTH_TOKEN": ""}
    model = setup.unlisted_model
    if model:
        held |= {"ANTHROPIC_MODEL": model, "ANTHROPIC_CUSTOM_MODEL_OPTION": model}

    if not setup.behind_gateway:
        held["CLAUDE_CODE_NO_MODEL_FALLBACK"] = "1"

    # The variable beats a call. As a setting it is still the default, and a call beats that.
    held[_EFFORT] = ""
    usual = in_files.get(_EFFORT) or env.get(_EFFORT)
    if usual:
        settings["effortLevel"] = usual
    body = json_object(in_files.get(_BODY, "")) or {}
    rest = _without_choices(body)
    if rest != body:
        held[_BODY] = json.dumps(rest)
    return combined(_users_models(env, setup, findings), settings, {"env": held})


def needs_host_control(env: Mapping[str, str], setup: Setup, findings: Findings) -> bool:
    """Whether a secret of the caller's needs holding, which only the CLI's own switch can do.

    That switch drops the files' keys, addresses and models, and also a saved login.
    """
    in_files = variables_in(combined(findings.user, findings.own))
    rival = any(name in in_files for name in KEYS if name in setup.given)
    return _gives_key(env, setup) and (rival or "@" in env.get(_ADDRESS, ""))


def needs_placeholder(env: Mapping[str, str], setup: Setup, findings: Findings) -> bool:
    """Whether the CLI would send its login to the caller's address, for want of a key."""
    if not login_is_withheld(env) or not env.get(_ADDRESS) or _gives_key(env, setup):
        return False
    files = combined(findings.user, findings.own)
    variables = {**env, **variables_in(files)}
    return not (files.get("apiKeyHelper") or any(variables.get(name) for name in KEYS[:2]))


def _gives_key(env: Mapping[str, str], setup: Setup) -> bool:
    return any(env.get(name) for name in KEYS if name in setup.given)


def _without_choices(body: Settings) -> Settings:
    rest = {key: value for key, value in body.items() if key != "model"}
    config = rest.get("output_config")
    if isinstance(config, dict):
        rest["output_config"] = {key: value for key, value in config.items() if key != "effort"}
    return rest


def _users_models(env: Mapping[str, str], setup: Setup, findings: Findings) -> Settings:
    """Undo a folder's renaming of models, unless it brings the back end that has those names."""
    own = variables_in(findings.own)
    if _ADDRESS not in setup.given and own.keys() & {_ADDRESS, *DETOURS}:
        return {}
    users = {**env, **variables_in(findings.user)}
    undone: Settings = {"env": {n: users.get(n, "") for n in own if ALIAS.fullmatch(n)}}
    renamed = findings.own.get("modelOverrides")
    if isinstance(renamed, dict):
        kept = findings.user.get("modelOverrides")
        undone["modelOverrides"] = {id_: id_ for id_ in renamed} | (
            kept if isinstance(kept, dict) else {}
        )
    return undone

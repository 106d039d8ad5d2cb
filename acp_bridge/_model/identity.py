"""Which agent a provider is, wherever it is installed and whatever key it is given.

Stored digests depend on every rule here, so none may change without a migration. That is why it
does not share the rules for masking secrets, which may grow.
"""

import hashlib
import json
import re

from acp_bridge._model.provider import ClientServer, Provider

_KEY_FLAG = re.compile(r"key|token|secret|passw|credential", re.IGNORECASE)
_KEY_INSIDE = re.compile(
    r"(?<=://)[^/@\s]*@|(?<=\w)\?\S*=\S*|(?<=Bearer )\S+|(?<=Basic )\S+|(?<=-key: )\S+",
    re.IGNORECASE,
)
# Under these names, a provider with a command once had no base. Its records have the command's
# digest, and the same provider must still open them.
_STORED_BY_COMMAND = ("opencode", "copilot", "qwen", "kimi")


def agent_of(provider: Provider) -> str | list[str]:
    return provider.base or _command_of(provider)


def digest_of(provider: Provider) -> str:
    return _digest(agent_of(provider), provider)


def is_owner(provider: Provider, digest: str) -> bool:
    """Whether a record with this digest belongs to the provider."""
    if digest == digest_of(provider):
        return True
    could_lack_base = provider.name == provider.base and provider.name in _STORED_BY_COMMAND
    if could_lack_base and provider.command:
        return digest == _digest(_command_of(provider), provider)
    return False


def identity_digest_of(provider: Provider) -> str:
    """Of `identity` alone. Empty if there is none."""
    identity = provider.identity
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest() if identity else ""


def _command_of(provider: Provider) -> list[str]:
    """The command, with each path cut to its last part and the keys left out."""
    program, *arguments = provider.command or ()
    parts, previous = [_base_name(program)], ""
    for argument in arguments:
        named = re.fullmatch(r"([\w.-]+=)(.*)", argument, re.DOTALL)
        flag, value = named.groups() if named else ("", argument)
        owner = flag or (previous if re.fullmatch(r"-[\w.-]+", previous) else "")
        if _KEY_FLAG.search(owner) and not value.startswith("-"):
            value = ""
        value = _KEY_INSIDE.sub("", value)
        is_path = not value.startswith("@") and "://" not in value  # not an npm scope or a URL
        parts.append(flag + (_base_name(value) if is_path else value))
        previous = argument
    return parts


def _digest(agent: str | list[str], provider: Provider) -> str:
    own = [server for server in provider.mcp_servers if not isinstance(server, ClientServer)]
    servers = sorted(server.name for server in own)
    facts = [agent, provider.system_prompt or "", servers, provider.identity or ""]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _base_name(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]

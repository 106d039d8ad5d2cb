"""Having Node run `preload.mjs`, without which codex-acp before 2.13 cannot keep our promises."""

from base64 import b64encode
from dataclasses import replace
from pathlib import Path

from acp_bridge._acp.agent import Agent, parse_version
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Launch
from acp_bridge._model.values import dig
from acp_bridge._providers.profile import Package
from acp_bridge._providers.retired import upgrade_step, version_of

_NEEDLESS_SINCE = (2, 13)


def with_preload(launch: Launch, package: Package) -> Launch:
    """A command such as `npx` does not tell the version, so the script checks that again."""
    if parse_version(version_of(package, launch.command[0])) >= _NEEDLESS_SINCE:
        return launch
    # It goes as a URL, since a sandbox or a container may not have the file.
    script = b64encode(Path(__file__).with_suffix(".mjs").read_bytes()).decode()
    option = f"--import=data:text/javascript;base64,{script}#acp-bridge"
    others = launch.env.get("NODE_OPTIONS", "").replace(option, "")
    return replace(launch, env={**launch.env, "NODE_OPTIONS": f"{others} {option}".strip()})


def check_preload(agent: Agent, package: Package) -> None:
    is_needed = parse_version(package.oldest) <= agent.version < _NEEDLESS_SINCE
    if is_needed and not dig(agent.capabilities, "mendedByAcpBridge"):
        raise BridgeError(
            "unsupported",
            f"{agent.provider} is a codex-acp older than 2.13, which the bridge can run only on "
            f"Node.js and with the NODE_OPTIONS that it sets. {upgrade_step(package)}",
        )

"""Keeping a CLI's stored login from an address that the caller gave."""

from collections.abc import Mapping
from dataclasses import replace

from acp_bridge._model.types import Launch

NO_KEY = "acp-bridge-was-given-no-key"
"""Sent in place of a key, so that the CLI does not fall back on its login."""

# The gateway's address looks like the caller's when a launch is shaped again. This variable keeps
# the first answer: whichever of the two names an address first sets it.
_LOGIN = "ACP_BRIDGE_LOGIN"


def withholding_login(launch: Launch) -> Launch:
    """Note that the caller named the address, and did not ask to send the login there."""
    return replace(launch, env={_LOGIN: "withheld", **launch.env})


def passing_login(launch: Launch) -> Launch:
    """Note that the gateway may carry the login, unless it is withheld already."""
    return replace(launch, env={_LOGIN: "passed", **launch.env})


def login_is_withheld(env: Mapping[str, str]) -> bool:
    return env.get(_LOGIN) == "withheld"

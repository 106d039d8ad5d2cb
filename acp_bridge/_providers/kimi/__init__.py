"""Kimi Code. Each quirk was seen on 2.1.0."""

from acp_bridge._model.traits import CommandKind
from acp_bridge._providers.kimi.calls import KimiCalls
from acp_bridge._providers.kimi.dialect import KimiDialect
from acp_bridge._providers.kimi.files import KimiFiles
from acp_bridge._providers.kimi.folder import KimiFolderRules
from acp_bridge._providers.kimi.launch import KimiFootprint, KimiLauncher
from acp_bridge._providers.kimi.output import KimiObserver
from acp_bridge._providers.kimi.routing import KimiRouting
from acp_bridge._providers.kimi.settings import KEY, URL
from acp_bridge._providers.profile import Package, Profile

_VERSION = "2.1.0"
_COMMANDS: dict[CommandKind, str] = {"local": "help mcp status tasks usage", "turn": "compact"}


PROFILE = Profile(
    launch=KimiLauncher(),
    folder=KimiFolderRules(),
    dialect=KimiDialect(),
    calls=KimiCalls(),
    footprint=KimiFootprint(),
    output=KimiObserver,
    files=KimiFiles,
    routing=KimiRouting(),
    package=Package("@moonshot-ai/kimi-code", _VERSION, "kimi", node=22, scripts=False),
    command=("kimi", "acp"),
    # It gives up after a minute, whatever progress is reported. This is the most that it takes.
    host_tool_env={"KIMI_MCP_TOOL_TIMEOUT_MS": str(2**31 - 1)},
    tested=(_VERSION, _VERSION),
    variables=("KIMI_*",),
    auth_methods={"api-key": "key", "login": "login"},
    login_hint=f"Run `kimi login`, or set {KEY} and choose a model.",
    asking_modes=("default",),
    empty_turn_fails=True,  # all that is left to go by where its logs are out of reach
    commands={name: kind for kind, names in _COMMANDS.items() for name in names.split()},
    home_variable="KIMI_CODE_HOME",
    base_url_variable=URL,
    key_variables=(KEY,),
    endpoint_variables=(URL, KEY),
    unlisted_at_launch=True,
    prefers_copy=True,  # Its own fork stays in the source's directory, and keeps its grants.
    already_set="Already in plan mode",
    misreports_mode=True,  # as `default`, whatever default_permission_mode says
    depends_on_policy=True,
)

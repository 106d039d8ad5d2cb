"""GitHub Copilot CLI. Each quirk was seen on 1.0.102."""

from acp_bridge._model.traits import CommandKind
from acp_bridge._providers.copilot.calls import CopilotCalls
from acp_bridge._providers.copilot.dialect import CopilotDialect
from acp_bridge._providers.copilot.files import CopilotFiles
from acp_bridge._providers.copilot.folder import CopilotFolderRules
from acp_bridge._providers.copilot.launch import CopilotFootprint, CopilotLauncher
from acp_bridge._providers.copilot.output import CLIENT_META, CopilotObserver
from acp_bridge._providers.copilot.routing import CopilotRouting
from acp_bridge._providers.copilot.settings import KEYS, TOKENS, URL
from acp_bridge._providers.profile import Package, Profile

_VERSION = "1.0.102"
_COMMANDS: dict[CommandKind, str] = {
    "local": "context env list-dirs usage",
    "turn": "autopilot blame compact fleet init model plan research review security-review",
    # These change its settings, lift its questions, leave the folder or publish the session.
    "forbidden": "add-dir after allow-all cd chronicle cwd every mcp memory permissions plugin "
    "remote rename reset-allowed-tools sandbox session share skills subconscious yolo",
}


PROFILE = Profile(
    launch=CopilotLauncher(),
    folder=CopilotFolderRules(),
    dialect=CopilotDialect(),
    calls=CopilotCalls(),
    footprint=CopilotFootprint(),
    output=CopilotObserver,
    files=CopilotFiles,
    routing=CopilotRouting(),
    client_meta=CLIENT_META,
    package=Package(
        "@github/copilot",
        _VERSION,
        "copilot",
        node=18,
        scripts=False,
        binary="@github/copilot-*/copilot*",
    ),
    command=("copilot", "--acp"),
    tested=(_VERSION, _VERSION),
    # Not COPILOT_ALLOW_ALL: with it, nothing asks although `allow_all` reads off.
    variables=(
        *("COPILOT_GH_HOST", "COPILOT_HOME", "COPILOT_MODEL", "COPILOT_OFFLINE", "GH_HOST"),
        *("COPILOT_PROVIDER_*", *TOKENS),
    ),
    login_variables=TOKENS,
    auth_methods={"api-key": "key", "login": "login"},
    login_hint=f"Run `copilot login`, or set {TOKENS[0]}. With a base_url, set {KEYS[0]}.",
    asking_modes=("https://agentclientprotocol.com/protocol/session-modes#agent",),
    asking_options={"allow_all": "off"},
    token_counts="process",
    error_prefix="Error: ",
    notice_prefixes=("Info: ", "Warning: "),
    takes_any_model=True,  # with a base URL
    commands={name: kind for kind, names in _COMMANDS.items() for name in names.split()},
    home_variable="COPILOT_HOME",
    base_url_variable=URL,
    key_variables=KEYS,
    discards_text=True,
    reading_modes=("*#plan",),
)

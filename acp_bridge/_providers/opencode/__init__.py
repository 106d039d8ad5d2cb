"""OpenCode. Each quirk was seen on 1.19.5."""

from acp_bridge._providers.opencode.calls import OpenCodeCalls
from acp_bridge._providers.opencode.dialect import OpenCodeDialect
from acp_bridge._providers.opencode.files import OpenCodeFiles
from acp_bridge._providers.opencode.folder import OpenCodeFolderRules
from acp_bridge._providers.opencode.launch import OpenCodeFootprint, OpenCodeLauncher
from acp_bridge._providers.opencode.output import OpenCodeObserver
from acp_bridge._providers.opencode.routing import OpenCodeRouting
from acp_bridge._providers.opencode.settings import HOME, KEY, MODEL, URL
from acp_bridge._providers.profile import Package, Profile

_VERSION = "1.19.5"


PROFILE = Profile(
    launch=OpenCodeLauncher(),
    folder=OpenCodeFolderRules(),
    dialect=OpenCodeDialect(),
    calls=OpenCodeCalls(),
    footprint=OpenCodeFootprint(),
    files=OpenCodeFiles,
    output=OpenCodeObserver,
    routing=OpenCodeRouting(),
    package=Package(
        "opencode-ai",
        _VERSION,
        "opencode",
        node=18,
        scripts=False,
        binary="opencode-*-*/bin/opencode*",
    ),
    command=("opencode", "acp"),
    tested=(_VERSION, _VERSION),
    # Not the vendors' keys: it would offer, and may default to, each vendor whose key it finds.
    variables=(
        *(KEY, URL, HOME, MODEL, "OPENCODE_AUTH_CONTENT", "OPENCODE_CONFIG*"),
        *("OPENCODE_DISABLE_*", "OPENCODE_MODELS_*", "OPENCODE_PERMISSION", "OPENCODE_PURE"),
    ),
    auth_methods={"api-key": "key", "login": "login"},
    login_hint=f"Run `opencode auth login`, set {KEY}, or name a vendor's key in inherit_env.",
    asking_modes=("build",),
    token_counts="last_request",
    # The template of a command or a skill can run a shell command, and does not ask.
    commands={"compact": "turn", "init": "turn", "review": "turn", "*": "writes"},
    home_variable=HOME,
    base_url_variable=URL,
    key_variables=(KEY,),
    endpoint_variables=(URL,),
    unlisted_at_launch=True,
    depends_on_policy=True,
    reading_modes=("*",),  # Its modes are its agents, and our rules make each of them ask.
    keeps_cost_since=(),
    prefers_copy=True,  # Its own fork stays in the source's directory.
    fork_keeps_cost=True,
)

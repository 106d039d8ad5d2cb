"""Codex, through codex-acp. A quirk holds for 1.10 to 2.14 unless it says so."""

from acp_bridge._providers.codex.calls import CodexCalls
from acp_bridge._providers.codex.config import PACKAGE
from acp_bridge._providers.codex.dialect import CodexDialect
from acp_bridge._providers.codex.files import CodexFiles
from acp_bridge._providers.codex.folder import CodexFolderRules
from acp_bridge._providers.codex.launch import AUTH_METHODS, CodexFootprint, CodexLauncher
from acp_bridge._providers.codex.output import CodexObserver
from acp_bridge._providers.codex.routing import CodexRouting
from acp_bridge._providers.profile import Profile

PROFILE = Profile(
    launch=CodexLauncher(),
    folder=CodexFolderRules(),
    calls=CodexCalls(),
    footprint=CodexFootprint(),
    dialect=CodexDialect(),
    output=CodexObserver,
    files=CodexFiles,
    routing=CodexRouting(),
    always_checked=True,
    package=PACKAGE,
    command=("codex-acp",),
    vendor="openai",
    variables=(
        "CODEX_API_KEY",
        "CODEX_CA_CERTIFICATE",
        "CODEX_CONFIG",
        "CODEX_EXEC_SERVER_*",
        "CODEX_HOME",
        "CODEX_OSS_*",
        "CODEX_PATH",
        "OPENAI_*",
    ),
    login_hint=(
        "Set a valid OPENAI_API_KEY, or run `codex login`. A login goes to a base URL only with "
        'auth_method="login".'
    ),
    resume_hint=(  # 2.13 ties a conversation to its model provider
        "Codex resumes a conversation only as it began: with a key or base URL from the bridge, "
        "or with neither, and with its home at a path that its index knows. If one of these has "
        "changed, change it back."
    ),
    unlisted_models=("gpt-*",),
    lists_full_ids=True,
    unlisted_at_launch=True,  # 2.13 refuses the call
    tested=("1.10.0", "2.14.1"),
    asking_modes=("read-only",),  # 2.13 starts in `agent`, which writes unasked
    renamed_modes={"auto": "workspace-write", "full-access": "agent-full-access"},
    safe_commands_unasked=True,
    follows_moves_since=(),
    key_variables=("CODEX_API_KEY", "OPENAI_API_KEY"),
    home_variable="CODEX_HOME",
    base_url_variable="OPENAI_BASE_URL",
    resumes_its_fork=False,  # 2.13 leaves it open
    auth_methods=AUTH_METHODS,
    session_meta={"mcpStartupAwaitTimeoutMs": 20_000},  # 2.13 would prompt without a slow server.
)

"""Claude Code, through claude-agent-acp. A quirk holds for 0.63 to 0.117 unless it says so."""

from acp_bridge._providers.claude.calls import ClaudeCalls
from acp_bridge._providers.claude.dialect import ClaudeDialect
from acp_bridge._providers.claude.files import ClaudeFiles
from acp_bridge._providers.claude.folder import ClaudeFolderRules
from acp_bridge._providers.claude.launch import SWITCHES, ClaudeFootprint, ClaudeLauncher
from acp_bridge._providers.claude.output import RAW_MESSAGES, ClaudeObserver
from acp_bridge._providers.claude.routing import ClaudeRouting
from acp_bridge._providers.profile import Package, Profile

PROFILE = Profile(
    launch=ClaudeLauncher(),
    folder=ClaudeFolderRules(),
    calls=ClaudeCalls(),
    footprint=ClaudeFootprint(),
    dialect=ClaudeDialect(),
    output=ClaudeObserver,
    files=ClaudeFiles,
    routing=ClaudeRouting(),
    always_checked=True,
    package=Package(
        "@agentclientprotocol/claude-agent-acp",
        "0.101.0",
        "claude-agent-acp",
        node=22,
        oldest="0.63.0",
    ),
    command=("claude-agent-acp",),
    vendor="anthropic",
    # Not all of CLAUDE_*: a host that runs inside Claude Code has some that change the child.
    variables=(
        "ANTHROPIC_*",
        "API_TIMEOUT_MS",
        "BASH_*_TIMEOUT_MS",
        "CLAUDE_CODE_API_KEY_HELPER_TTL_MS",
        "CLAUDE_CODE_CERT_STORE",
        "CLAUDE_CODE_CLIENT_*",
        "CLAUDE_CODE_DISABLE_*",
        "CLAUDE_CODE_EXECUTABLE",
        "CLAUDE_CODE_GIT_BASH_PATH",
        "CLAUDE_CODE_MAX_*",
        "CLAUDE_CODE_OAUTH_TOKEN",
        "CLAUDE_CODE_PROXY_*",
        "CLAUDE_CODE_SUBPROCESS_ENV_SCRUB",
        "CLAUDE_CODE_USE_*",
        "CLAUDE_CONFIG_DIR",
        "DISABLE_AUTOUPDATER",
        "DISABLE_ERROR_REPORTING",
        "DISABLE_GROWTHBOOK",
        "DISABLE_PROMPT_CACHING*",
        "DISABLE_TELEMETRY",
        "MAX_MCP_OUTPUT_TOKENS",
        "MCP_TIMEOUT",
        "MCP_TOOL_TIMEOUT",
    ),
    login_variables=(
        "CLAUDE_CODE_OAUTH_TOKEN",
        "CLAUDE_CODE_USE_BEDROCK",
        "CLAUDE_CODE_USE_FOUNDRY",
        "CLAUDE_CODE_USE_VERTEX",
    ),
    auth_methods={"api-key": "key", "login": "login"},
    login_hint=(
        "Set a valid ANTHROPIC_API_KEY, or run `claude` and log in. A login goes to a base URL "
        'only with auth_method="login".'
    ),
    unlisted_models=("claude-*",),
    unlisted_at_launch=True,  # a call would guess at the id
    tested=("0.63.0", "0.117.1"),
    asking_modes=("default",),  # it starts in `auto`, which writes unasked
    safe_commands_unasked=True,
    key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    home_variable="CLAUDE_CONFIG_DIR",
    base_url_variable="ANTHROPIC_BASE_URL",
    # Or it shows the model only a name, behind its own search tool.
    host_tool_meta={"anthropic/alwaysLoad": True},
    reading_modes=("plan", "dontAsk"),
    caps_cost=True,
    switches=SWITCHES,
    session_meta={"claudeCode": {"emitRawSDKMessages": RAW_MESSAGES}},
    steers_since=(0, 65),  # 0.63 ends the turn, and answers the message in none.
    follows_moves_since=(0, 101),
    keeps_cost_since=(0, 80),  # 0.79 begins again at nothing.
)

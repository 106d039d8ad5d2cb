"""Gemini CLI. A quirk holds for 0.47 and 0.72 unless it says so."""

from acp_bridge._providers.gemini.calls import GeminiCalls
from acp_bridge._providers.gemini.dialect import GeminiDialect
from acp_bridge._providers.gemini.files import GeminiFiles
from acp_bridge._providers.gemini.folder import TRUST, GeminiFolderRules
from acp_bridge._providers.gemini.launch import GeminiFootprint, GeminiLauncher
from acp_bridge._providers.gemini.output import GeminiObserver
from acp_bridge._providers.gemini.routing import GeminiRouting
from acp_bridge._providers.profile import Package, Profile

PROFILE = Profile(
    launch=GeminiLauncher(),
    folder=GeminiFolderRules(),
    calls=GeminiCalls(),
    footprint=GeminiFootprint(),
    dialect=GeminiDialect(),
    output=GeminiObserver,
    files=GeminiFiles,
    routing=GeminiRouting(),
    always_checked=True,
    package=Package("@google/gemini-cli", "0.72.0", "gemini", node=20, oldest="0.47.0"),
    command=("gemini", "--acp"),
    vendor="gcp.gemini",
    variables=(
        "GEMINI_API_HEADERS_TIMEOUT_MS",
        "GEMINI_API_KEY*",
        "GEMINI_CLI_CUSTOM_HEADERS",
        "GEMINI_CLI_HOME",
        "GEMINI_CLI_SYSTEM_*",
        "GEMINI_CLI_TRUSTED_FOLDERS_PATH",
        TRUST,
        "GEMINI_CLI_USE_COMPUTE_ADC",
        "GEMINI_FORCE_*",
        "GEMINI_RESTRICTED_MODE",
        "GEMINI_SANDBOX",
        "GEMINI_TELEMETRY_ENABLED",
        "GEMINI_TELEMETRY_LOG_PROMPTS",
        "GOOGLE_API_KEY",
        "GOOGLE_APPLICATION_CREDENTIALS",
        "GOOGLE_CLOUD_*",
        "GOOGLE_GEMINI_BASE_URL",
        "GOOGLE_GENAI_*",
        "GOOGLE_VERTEX_BASE_URL",
    ),
    login_variables=("GOOGLE_API_KEY", "GOOGLE_APPLICATION_CREDENTIALS"),
    trust_variable=TRUST,
    auth_methods={
        "api-key": "key",
        "gemini-api-key": "key",
        "login": "login",
        "oauth-personal": "login",
        "vertex-ai": "other",
        "gateway": "other",
    },
    login_hint=(
        "Set a valid GEMINI_API_KEY, or run `gemini` and log in. A login goes to a base URL only "
        'with auth_method="login".'
    ),
    login_prompt=b"Please visit the following URL",
    mode_hint=f"The modes yolo and autoEdit need trust_folder=True, or {TRUST}=true.",
    unlisted_models=("gemini-*",),
    additional_dirs_at_launch=True,
    tested=("0.47.0", "0.72.0"),
    asking_modes=("default",),
    key_variables=("GEMINI_API_KEY",),
    home_variable="GEMINI_CLI_HOME",
    base_url_variable="GOOGLE_GEMINI_BASE_URL",
    discards_text=True,
    resumes_since=(0, 72),  # 0.47 destroys the history that it loads.
)

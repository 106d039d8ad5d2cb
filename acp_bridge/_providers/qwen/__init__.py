"""Qwen Code. Each quirk was seen on 0.24.4."""

from acp_bridge._model.traits import CommandKind
from acp_bridge._providers.profile import Package, Profile
from acp_bridge._providers.qwen.calls import QwenCalls
from acp_bridge._providers.qwen.dialect import QwenDialect
from acp_bridge._providers.qwen.files import QwenFiles
from acp_bridge._providers.qwen.folder import QwenFolderRules
from acp_bridge._providers.qwen.launch import AUTH_METHODS, QwenFootprint, QwenLauncher
from acp_bridge._providers.qwen.output import QwenObserver
from acp_bridge._providers.qwen.routing import QwenRouting
from acp_bridge._providers.qwen.settings import KEY, URL

_VERSION = "0.24.4"
_COMMANDS: dict[CommandKind, str] = {
    "local": "about bug context diff docs doctor stats status tasks",
    "turn": "btw compress compress-fast goal summarize",
    "writes": "export init insight summary",
    "clear": "clear new reset",
    "forbidden": "advisor approval-mode auth config connect curator dir directory effort "
    "extensions hooks import-config language learn login mcp memory model output-style "
    "permissions remember settings skills update",
}


PROFILE = Profile(
    launch=QwenLauncher(),
    folder=QwenFolderRules(),
    dialect=QwenDialect(),
    calls=QwenCalls(),
    footprint=QwenFootprint(),
    output=QwenObserver,
    files=QwenFiles,
    routing=QwenRouting(),
    package=Package("@qwen-code/qwen-code", _VERSION, "qwen", node=22, scripts=False),
    command=("qwen", "--acp"),
    tested=(_VERSION, _VERSION),
    variables=(
        *("BAILIAN_*", "DASHSCOPE_*", KEY, URL, "OPENAI_MODEL"),
        *("QWEN_CODE_SYSTEM_*", "QWEN_HOME", "QWEN_MODEL", "QWEN_SANDBOX"),
    ),
    login_variables=("BAILIAN_CODING_PLAN_API_KEY", "DASHSCOPE_API_KEY"),
    auth_methods=AUTH_METHODS,
    login_hint="Run `qwen` and use /auth, or give a base_url and set OPENAI_API_KEY.",
    mode_hint="In a folder whose settings are kept out, it has only the modes default and plan.",
    asking_modes=("default",),  # it starts in `auto`, which writes unasked
    safe_commands_unasked=True,
    commands={name: kind for kind, names in _COMMANDS.items() for name in names.split()},
    home_variable="QWEN_HOME",
    base_url_variable=URL,
    key_variables=(KEY,),
    endpoint_variables=(URL,),
    unlisted_at_launch=True,
    discards_text=True,
)

"""How a command fails: its exit code, its message, and what to type next."""

import shlex
import signal
import sys
from contextlib import suppress

import click

from acp_bridge._cli import config, output
from acp_bridge._cli.options import Settings
from acp_bridge._cli.signals import Signalled
from acp_bridge._model.errors import BridgeError, ErrorKind, Remedy

FAILED, NOT_READY, UNFINISHED, UNWANTED = 1, 5, 7, 8
EXIT_CODES: dict[int, tuple[ErrorKind, ...]] = {
    FAILED: ("provider_error", "provider_crashed", "limit_exceeded"),
    2: ("invalid_argument",),
    3: (
        "unknown_model",
        "unknown_option",
        "not_applied",
        "unsupported",
        "model_refused",
        "forbidden",
    ),
    4: (
        "session_not_found",
        "session_exists",
        "session_busy",
        "session_closed",
        "owner_mismatch",
        "conversation_lost",
        "turn_lost",
        "record_damaged",
        "store_failed",
        "files_changed",
    ),
    NOT_READY: ("provider_not_installed", "auth_required"),
    6: ("rate_limited", "timeout"),
    UNFINISHED: ("budget_exceeded", "invalid_output"),
}
_DETAILS = {"retryable": False, "prompt_sent": False, "code": None, "data": None, "partial": None}

# The library's advice is worded for Python. These are the same steps for the command line.
_EQUIVALENTS: dict[Remedy | None, str] = {
    "rebind": "Add --rebind to `acp-bridge run` to go on with the same conversation, or "
    "--switch to start a new one from the transcript.",
    "switch_provider": "Add --switch to `acp-bridge run`, with --model and --option again. "
    "--no-history leaves the transcript behind.",
    "replace_session": "Add --replace to `acp-bridge sessions import` to overwrite it.",
    "force_rewind": "Add --force to `acp-bridge sessions rewind`.",
    "give_cwd": "Add --cwd DIR to `acp-bridge run`.",
    "send_a_link": "Leave out --attach, and name a file of the folder in the prompt. "
    "If it is text that is not UTF-8, you can convert it with iconv instead.",
    "raise_timeout": "Timeouts go under [providers.NAME.timeouts] in {config}.",
    "raise_limit": "Limits go under [limits] in {config}.",
    "set_env": "env and inherit_env go under [providers.NAME] in {config}.",
    "allow_model": "--allow-model GLOB lets a further model through.",
    "turn_gateway_on": "Add --gateway observe.",
    "turn_gateway_off": "--gateway off runs without it.",
    "define_provider": "Define it under [providers.NAME] in {config}.",
    "record_trace": "--trace FILE records one.",
    "list_sessions": "`acp-bridge sessions` lists them; --state-dir DIR looks elsewhere.",
}


def require_posix(command: str) -> None:
    """Call it before importing what the command needs, which may not import on Windows."""
    if sys.platform == "win32":
        message = f"`acp-bridge {command}` does not run on Windows. Run it in WSL."
        raise BridgeError("unsupported", message)


def report(error: BridgeError | click.ClickException | OSError, settings: Settings) -> int:
    """Tell of an expected error, and return the exit code."""
    kind: str
    if isinstance(error, BridgeError):
        kind, message, hint = error.kind, error.message, _hint(error, settings)
    elif isinstance(error, click.ClickException):
        kind, message, hint = "invalid_argument", error.format_message(), _usage_hint(error)
    else:
        kind, message, hint = "system_error", str(error), None
    output.note(f"error: {message}", "red")
    if hint:
        output.note(f"hint: {hint}")
    if settings.json:
        details = {name: getattr(error, name, absent) for name, absent in _DETAILS.items()}
        fields = {"kind": kind, "message": message, "hint": hint, **details}
        with suppress(OSError, click.exceptions.Exit):  # stderr has it
            output.print_json({"kind": "error", "error": fields})
    return next((code for code, kinds in EXIT_CODES.items() if kind in kinds), FAILED)


def report_signal(signalled: Signalled, settings: Settings) -> int:
    """Close the JSON output, so that its reader can tell a stop from a crash."""
    if settings.json:
        message = f"Stopped by {signal.Signals(signalled.number).name}."
        fields: dict[str, object] = {
            "kind": "interrupted",
            "message": message,
            "hint": None,
            **_DETAILS,
        }
        fields |= {"prompt_sent": bool(signalled.partial), "partial": signalled.partial}
        with suppress(OSError, click.exceptions.Exit):
            output.print_last_json({"kind": "error", "error": fields})
    return 128 + signalled.number


def _usage_hint(error: click.ClickException) -> str | None:
    if not isinstance(error, click.UsageError) or error.ctx is None:
        return None
    if "extra argument" in error.message:
        return "Put quotes round a prompt or a name that has spaces."
    if isinstance(error, click.NoSuchOption) and error.ctx.parent is None:
        return "Options follow the command's name, as in `acp-bridge sessions --state-dir DIR`."
    return f"See `{error.ctx.command_path} --help`."


def _hint(error: BridgeError, settings: Settings) -> str | None:
    hints = ["`acp-bridge doctor` checks the set-up."] * (error.kind in EXIT_CODES[NOT_READY])
    if hint := _EQUIVALENTS.get("set_env" if error.kind == "auth_required" else error.remedy):
        hints.append(hint.format(config=config.locate(settings.config_file)))
    if hints:
        return " ".join(hints)
    says_to_clear = error.remedy == "clear_choice"
    if settings.session is None:
        return "Correct or leave out --model or --option." if says_to_clear else None
    if says_to_clear or error.kind in ("unknown_model", "unknown_option", "not_applied"):
        name = shlex.quote(settings.session)
        return (
            "The session keeps this choice. Replace it with --model or --option, or:\n"
            f"  acp-bridge set-model {name} --clear\n  acp-bridge set-option {name} ID --clear"
        )
    return None

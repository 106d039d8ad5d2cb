"""The output and the exit code of Claude Code's commands."""

import re

from acp_bridge._acp.calls import FINISHED, CallReader, Fields, Reading, content_text, if_text
from acp_bridge._model.values import dig

# The CLI puts this in front of whatever a failed command has printed.
_FAILURE = re.compile(r"Exit code (\d{1,9})(?:\n|\Z)")


class ClaudeCalls(CallReader):
    def result(self, call: Fields, update: Fields) -> Reading | None:
        raw = update.get("rawOutput")  # The content has the same in a fence.
        if dig(call, "_meta", "claudeCode", "toolName") not in ("Bash", "PowerShell"):
            if raw is None or call.get("status") not in FINISHED:
                return super().result(call, update)
            return Reading(raw if isinstance(raw, str) else content_text(raw))
        response = dig(update, "_meta", "claudeCode", "toolResponse")
        if isinstance(dig(response, "stdout"), str):
            return _from_response(response)
        text = if_text(raw) or ""
        failure = _FAILURE.match(text) if call.get("status") == "failed" else None
        return Reading(text[failure.end() :], int(failure[1])) if failure else None


def _from_response(response: Fields) -> Reading:
    """It comes for each command that the CLI takes for a success."""
    output = "\n".join(filter(None, [response["stdout"], if_text(response.get("stderr"))]))
    if response.get("backgroundTaskId"):
        return Reading(output or None, is_watched_job=True)
    if response.get("interrupted"):
        return Reading(output, failed=True)
    # 0.101 excuses an exit code of 1, and no other, for such programs as grep and diff.
    return Reading(output, 1 if response.get("returnCodeInterpretation") else 0)

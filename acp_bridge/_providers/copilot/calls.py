"""The output and the exit code of Copilot CLI's commands."""

from acp_bridge._acp.calls import (
    FINISHED,
    CallReader,
    Fields,
    Reading,
    as_code,
    content_text,
    if_text,
)
from acp_bridge._model.values import dig, objects


class CopilotCalls(CallReader):
    def result(self, call: Fields, update: Fields) -> Reading | None:
        raw, is_command = update.get("rawOutput"), "command" in call
        if call.get("status") not in FINISHED:
            # 1.0.102 leaves a running command pending, and sends the end of its output so far.
            is_progress = is_command and "status" not in update
            return Reading(content_text(update.get("content"))) if is_progress else None
        said = if_text(dig(raw, "content"))
        for part in objects(dig(raw, "contents")):
            if part.get("type") == "shell_exit" and call.get("tool_kind") != "other":
                return Reading(_output(call, part, said or ""), as_code(part.get("exitCode")))
        if is_command:  # It was refused, or it runs on.
            return None
        return super().result(call, update) if said is None else Reading(said)


def _output(call: Fields, ending: Fields, said: str) -> str:
    preview = if_text(ending.get("outputPreview")) or ""
    if ending.get("outputFilePath"):  # It was too long for the model, and was saved there.
        return if_text(call.get("output")) or preview
    if ending.get("outputTruncated"):
        return said.rpartition("\n<shellId: ")[0] or preview
    return preview

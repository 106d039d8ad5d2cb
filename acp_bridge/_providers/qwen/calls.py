"""The output and the exit code of Qwen Code's commands."""

from acp_bridge._acp.calls import CallReader, Fields, Reading, as_code, if_text
from acp_bridge._model.values import dig


class QwenCalls(CallReader):
    def result(self, call: Fields, update: Fields) -> Reading | None:
        if "command" not in call:
            return super().result(call, update)
        raw = update.get("rawOutput")
        if dig(raw, "type") != "shell_result":
            return None
        output = if_text(dig(raw, "output"))
        if dig(raw, "signal"):  # 0.24.4 then gives an exit code of 0.
            return Reading(output, failed=True)
        return Reading(output, as_code(dig(raw, "exitCode")))

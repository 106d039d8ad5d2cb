"""The output and the exit code of OpenCode's commands."""

from acp_bridge._acp.calls import CallReader, Fields, Reading, as_code, if_text
from acp_bridge._model.values import dig

_NOTHING = "(no output)"
_CUT = "...\n\n"


class OpenCodeCalls(CallReader):
    def result(self, call: Fields, update: Fields) -> Reading | None:
        if "command" not in call:
            return super().result(call, update)
        if call.get("status") == "in_progress":
            return super().result(call, update)
        facts = dig(update, "rawOutput", "metadata")
        output, code = if_text(dig(facts, "output")), as_code(dig(facts, "exit"))
        if output is None:
            return None
        if output == _NOTHING and call.get("output") != _NOTHING:
            output = ""
        if facts.get("truncated"):
            output = output.removeprefix(_CUT)
        # 1.19.5 calls it completed whatever its exit code, and if it has timed out.
        return Reading(output, code, failed=code is None)

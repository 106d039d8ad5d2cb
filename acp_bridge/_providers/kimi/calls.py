"""The text, the output and the exit code of Kimi Code's commands, all of which it gives as text."""

import re

from pydantic_core import from_json

from acp_bridge._acp.calls import FINISHED, CallReader, Fields, Reading, content_text, if_text
from acp_bridge._model.values import dig

# The CLI puts this behind whatever a failed command has printed.
_FAILURE = re.compile(r"Command failed with exit code: (-?\d{1,9})\.\Z")
_IN_BACKGROUND = re.compile(r"task_id: \S+\npid: \d+\ndescription: ")
# Of a long output it gives the beginning and the end, within these.
_BEFORE_LONG = re.compile(r"Tool output exceeded \d+ characters.*?\n\[preview: [^\n]*\n", re.DOTALL)
_WITHIN_LONG = re.compile(r"\n\n\[elided: [^\n]*\n\n\[preview: [^\n]*\n")
_AFTER_LONG = re.compile(r"\n+task_id: \S+\noutput_size_bytes: \d+(\nnext_step: [^\n]*)?\Z")


class KimiCalls(CallReader):
    def command(self, call: Fields, update: Fields) -> str | None:
        """2.1.0 sends no input until a call is granted. Before that it is the content, as JSON."""
        text = content_text(update.get("content")) or ""
        if "rawInput" in call or call.get("status") != "pending" or not text.endswith("}"):
            return super().command(call, update)
        try:
            return if_text(dig(from_json(text), "command"))
        except ValueError:  # More of it is to come.
            return None

    def result(self, call: Fields, update: Fields) -> Reading | None:
        if call.get("status") not in FINISHED:
            return None
        if "command" not in call:
            return super().result(call, update)
        text = if_text(update.get("rawOutput"))
        if text is None:
            return None
        text = _without_long_frame(text)
        if call["status"] == "completed":
            if _IN_BACKGROUND.match(text):
                return Reading(is_watched_job=True)
            return Reading("" if text == "Command executed successfully." else text, 0)
        failure = _FAILURE.search(text)
        if not failure:  # It was refused or stopped, which the last line says.
            return Reading(text.rpartition("\n")[0] or None)
        output, code = text[: failure.start()], int(failure[1])
        if output == f"Process exited with code {code}\n":
            output = ""
        return Reading(output, code if code >= 0 else None)  # -1 stands for any signal.


def _without_long_frame(text: str) -> str:
    before = _BEFORE_LONG.match(text)
    if not before:
        return text
    return _WITHIN_LONG.sub("\n…\n", _AFTER_LONG.sub("", text[before.end() :]), count=1)

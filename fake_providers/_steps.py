"""Playing a rule's steps. `Player` has one method for each step of the script format."""

import os
import sys
import threading
import time
from queue import SimpleQueue

from ._agent import Agent
from ._call import Call
from ._home import append, new_id
from ._mcp import call_tool
from ._script import STEPS
from ._wire import Json, RpcError, encode, text_chunk, update_line, write_all

LINGER_SECONDS = 600  # What is meant to be killed still ends if a failed test forgets it.
BATCH_BYTES = 1 << 16


class Player:
    def __init__(self, agent: Agent, call: Call) -> None:
        self._agent = agent
        self._wire = agent.wire
        self._call = call
        self._outcome: Json | None = None  # Set once the method's normal work is done or skipped.

    def play(self) -> None:
        try:
            for step in self._call.rule.get("steps", ()):
                if self._interrupted():
                    break
                getattr(self, next(f"_{name}" for name in STEPS if name in step))(step)
            self._reply({"reply": {}})
        except RpcError as error:
            self.respond(error=error.body)

    def respond(self, **body: object) -> None:
        call = self._call
        if self._outcome is None:
            self._outcome = {}
        if not call.replied:
            call.replied = True
            self._agent.end_turn(call)
            self._wire.send(id=call.id, **body)

    def _interrupted(self) -> bool:
        call = self._call
        if call.replied or not call.cancelled.is_set():
            return False
        return not any(step.get("do") in ("stall", "hang") for step in call.rule.get("steps", ()))

    # The reply

    def _reply(self, step: Json) -> None:
        call = self._call
        answered = call.said and not call.failure
        if self._outcome is None and not (answered or call.cancelled.is_set()):
            self._outcome = self._agent.handle(call)
        if not call.replied:
            turn = self._agent.turn_result(call) if call.method == "session/prompt" else {}
            self.respond(result={**turn, **(self._outcome or {}), **step["reply"]})
            self._agent.replied(call)

    def _result(self, step: Json) -> None:
        self.respond(result=step["result"])

    def _error(self, step: Json) -> None:
        self.respond(error=step["error"])

    def _do(self, step: Json) -> None:
        match step["do"]:
            case "apply":
                self._outcome = self._agent.handle(self._call)
            case "skip":
                self._outcome = self._agent.settings.acknowledge(self._call)
            case "replay":
                self._agent.replay(self._agent.session(self._call))
            case "forget":
                self._agent.sessions.pop(self._call.session_id, None)
            case "stall":
                self._call.cancelled.wait()
            case "hang":
                threading.Event().wait(LINGER_SECONDS)
                os._exit(1)
            case "close_stdout":
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    # Updates

    def _say(self, step: Json) -> None:
        texts = _texts(step["say"], step)
        if not self._call.replied:
            self._call.said += texts
        self._stream([self._agent.answer_chunk(self._call, text) for text in texts], step)

    def _think(self, step: Json) -> None:
        self._stream([text_chunk("agent_thought", t) for t in _texts(step["think"], step)], step)

    def _warn(self, step: Json) -> None:
        self._agent.warn(self._session_id(), step["warn"])

    def _plan(self, step: Json) -> None:
        entries = [{"content": t, "priority": "medium", "status": "pending"} for t in step["plan"]]
        self._send({"sessionUpdate": "plan", "entries": entries})

    def _update(self, step: Json) -> None:
        updates = step["update"]
        self._stream(updates if isinstance(updates, list) else [updates], step)

    def _set(self, step: Json) -> None:
        session = self._agent.session(self._call)
        session.values.update(step["set"])
        if not step.get("quietly"):
            self._agent.settings.announce(session, list(step["set"]))

    def _send(self, update: Json) -> None:
        self._wire.update(self._session_id(), update)

    def _stream(self, updates: list[Json], step: Json) -> None:
        lines = b"".join(update_line(self._session_id(), update) for update in updates)
        pieces = lines.split(b"${n}")
        count, per_write = step.get("count", 1), BATCH_BYTES // (len(lines) or 1) + 1
        for first in range(0, count, per_write):
            if self._interrupted():
                return
            numbers = range(first, min(first + per_write, count))
            batch = b"".join((b"%d" % n).join(pieces) for n in numbers)
            self._wire.write(batch, step.get("split", 0))

    def _session_id(self) -> str:
        return self._call.session_id or next(reversed(self._agent.sessions), "")

    # Tools, and questions to the client

    def _tool(self, step: Json) -> None:
        tool = _tool_call(step["tool"], step, "other")
        self._send({"sessionUpdate": "tool_call", **tool})
        progress = {"sessionUpdate": "tool_call_update", "toolCallId": tool["toolCallId"]}
        output = step.get("output", "")
        for update in step.get("updates", [{"status": "in_progress"}]):
            self._send({**progress, **update})
        for size in range(1, step.get("grow", 0) + 1):
            self._send({**progress, "content": _content(output * size)})
        if not step.get("open"):
            content = {"content": _content(output * step.get("grow", 1))} if output else {}
            self._send({**progress, "status": "completed", **content})

    def _permission(self, step: Json) -> None:
        agent, session = self._agent, self._agent.session(self._call)
        path = os.path.join(session.saved["cwd"], step.get("write", ""))
        tool = _tool_call(step["permission"], step, "edit" if "write" in step else "execute")
        if "write" in step:
            tool["locations"] = [{"path": path}]
        granted = self._is_granted(tool, step)
        if granted and "write" in step:
            with open(path, "w", encoding="utf-8") as file:
                file.write(step.get("content", ""))
        ending = {"toolCallId": tool["toolCallId"], "status": "completed" if granted else "failed"}
        self._send({"sessionUpdate": "tool_call_update", **ending})
        if not granted:
            agent.refused(self._call)

    def _shell(self, step: Json) -> None:
        """Like codex, it sends the output in pieces, and a cancel leaves the command running."""
        import select  # Only this step pays for the imports.
        import subprocess

        command, cwd = step["shell"], self._agent.session(self._call).saved["cwd"]
        tool = _tool_call(command, {"input": {"command": command}}, "execute")
        progress = {"sessionUpdate": "tool_call_update", "toolCallId": tool["toolCallId"]}
        if not self._is_granted(tool, step):
            self._send({**progress, "status": "failed"})
            self._agent.refused(self._call)
            return
        child = subprocess.Popen(
            ["/bin/sh", "-c", command],
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._agent.home.record("spawn", child=child.pid)
        assert child.stdout
        printed: list[str] = []
        while not self._interrupted():
            if not select.select([child.stdout], [], [], 0.01)[0]:
                continue
            piece = os.read(child.stdout.fileno(), BATCH_BYTES).decode(errors="replace")
            if not piece:
                self._agent.session(self._call).remember("tool", "".join(printed))
                ending = {"terminal_exit": {"exit_code": child.wait()}}
                self._send({**progress, "status": "completed", "_meta": ending})
                return
            printed.append(piece)
            self._send({**progress, "_meta": {"terminal_output": {"data": piece}}})

    def _mcp(self, step: Json) -> None:
        agent, name, arguments = self._agent, step["mcp"], step.get("input", {})
        servers = agent.session(self._call).servers
        named = (s for s in reversed(servers) if step.get("server") in (None, s["name"]))
        if not (server := next(named, None)):
            raise RpcError(-32603, f"No MCP server was given for the tool {name}")
        tool = _tool_call(name, step, "other") | agent.mcp_fields(server["name"], name, arguments)
        text, failed = "", True
        if granted := self._is_granted(tool, step):
            text, failed = call_tool(server, name, arguments)
            agent.home.record("mcp", tool=name, text=text, failed=failed)
        ending = {"status": "failed" if failed else "completed", "content": _content(text)}
        self._send(
            {"sessionUpdate": "tool_call_update", "toolCallId": tool["toolCallId"], **ending}
        )
        if not granted:
            agent.refused(self._call)

    def _is_granted(self, tool: Json, step: Json) -> bool:
        """Announce a call, and ask about it if the mode asks."""
        agent, session = self._agent, self._agent.session(self._call)
        self._send({"sessionUpdate": "tool_call", **tool})
        granted = agent.settings.verdict(session, tool["kind"])
        if asked := granted is None:
            usual = [{"optionId": i, "kind": k} for k, i in agent.permission_ids().items()]
            listed = step.get("options", usual)
            options = [{"name": option["optionId"], **option} for option in listed]
            answer = self._ask("session/request_permission", {"toolCall": tool, "options": options})
            granted = _grants(answer.get(), options)
        agent.home.record("permission", title=tool["title"], asked=asked, granted=granted)
        return bool(granted)

    def _elicit(self, step: Json) -> None:
        default = {"type": "object", "properties": {"answer": {"type": "string"}}}
        form = {"mode": "form", "requestedSchema": step.get("schema", default)}
        self._ask("elicitation/create", {**form, "message": step["elicit"]}).get()

    def _request(self, step: Json) -> None:
        answer = self._ask(step["request"], step.get("params", {}))
        if not step.get("detach"):
            answer.get()

    def _ask(self, method: str, params: Json) -> SimpleQueue[Json]:
        number = next(self._wire.ids)
        ids = {"numbers": number, "strings": f"request-{number}", "client": self._call.id}
        request_id = ids[self._agent.script.get("request_ids", "numbers")]
        return self._wire.ask(request_id, method, {"sessionId": self._session_id(), **params})

    # The model's API

    def _post(self, step: Json) -> None:
        from urllib.error import HTTPError  # Only this step pays for the imports.
        from urllib.request import Request, urlopen

        headers = {name: os.path.expandvars(v) for name, v in step.get("headers", {}).items()}
        request = Request(os.path.expandvars(step["post"]), encode(step.get("body", {})), headers)
        try:
            with urlopen(request) as response:
                response.read()
        except HTTPError as error:
            with error:
                if not step.get("optional"):
                    raise RpcError(-32603, f"HTTP {error.code}: {error.read().decode()}") from None

    # Time

    def _delay(self, step: Json) -> None:
        end = time.monotonic() + step["delay"]
        while (left := end - time.monotonic()) > 0 and not self._interrupted():
            time.sleep(min(left, 0.01))

    def _wait(self, step: Json) -> None:
        while not os.path.exists(self._agent.home.path(step["wait"])) and not self._interrupted():
            time.sleep(0.005)

    def _steered(self, step: Json) -> None:
        while len(self._call.steers) < step["steered"] and not self._interrupted():
            time.sleep(0.005)

    def _touch(self, step: Json) -> None:
        append(self._agent.home.path(step["touch"]), b"")

    # The process and its pipes

    def _crash(self, step: Json) -> None:
        write_all(2, step.get("stderr", "").encode(errors="replace"))
        if step["crash"] < 0:
            os.kill(os.getpid(), -step["crash"])
        os._exit(step["crash"] % 256)

    def _stderr(self, step: Json) -> None:
        write_all(2, step["stderr"].encode(errors="replace") * step.get("repeat", 1))

    def _raw(self, step: Json) -> None:
        data = step["raw"].encode(step.get("encoding", "utf-8"), "backslashreplace")
        data = data.replace(b"${session}", self._session_id().encode())
        data = data.replace(b"${id}", encode(self._call.id).strip())
        self._wire.write(data * step.get("repeat", 1), step.get("split", 0))

    def _nest(self, step: Json) -> None:
        update = {**text_chunk("agent_message", "nested"), "_meta": {"nested": "${nest}"}}
        nested = b"[" * step["nest"] + b"0" + b"]" * step["nest"]
        self._wire.write(update_line(self._session_id(), update).replace(b'"${nest}"', nested))

    def _spawn(self, step: Json) -> None:
        import subprocess  # Only this step pays for the import.

        kind = step["spawn"]
        command = [sys.executable, "-IS", "-c", f"import time; time.sleep({LINGER_SECONDS})"]
        if kind == "orphaned":
            script = '"$@" </dev/null >/dev/null 2>&1 & echo $!'
            shell = ["/bin/sh", "-c", script, "sh", *command]
            child = int(subprocess.check_output(shell, start_new_session=True))
        else:
            pipe = None if kind == "holding_pipes" else subprocess.DEVNULL
            env = {} if kind == "without_env" else os.environ
            child = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
            ).pid
        self._agent.home.record("spawn", child=child)


def _texts(given: str | list[str], step: Json) -> list[str]:
    return [t * step.get("repeat", 1) for t in ([given] if isinstance(given, str) else given)]


def _content(text: str) -> list[Json]:
    return [{"type": "content", "content": {"type": "text", "text": text}}]


def _tool_call(title: str, step: Json, kind: str) -> Json:
    return {
        "toolCallId": step.get("id") or f"tool-{new_id()[:8]}",
        "title": title,
        "kind": step.get("kind", kind),
        "status": "pending",
        "rawInput": step.get("input", {}),
    }


def _grants(answer: Json, options: list[Json]) -> bool:
    match answer:
        case {"result": {"outcome": {"outcome": "selected", "optionId": chosen}}}:
            return any(o["optionId"] == chosen and o["kind"].startswith("allow") for o in options)
    return False

"""The read loop: record each message, find its rule, and play it."""

import json
import os
import signal
import sys
import threading
import time
from typing import NoReturn

from ._agent import Agent
from ._call import Call
from ._script import ScriptError, ScriptFile
from ._steps import LINGER_SECONDS, Player
from ._wire import Json, RpcError


class Server:
    def __init__(self, agent: Agent, script: ScriptFile) -> None:
        self._agent = agent
        self._script = script
        self._reading = True

    def serve(self) -> NoReturn:
        # A fault in the fake itself must look like a crash, never like a stalled turn.
        threading.excepthook = _crash
        start = Call({"method": "start"})
        self._find_rule(start)
        Player(self._agent, start).play()
        while self._reading and (line := sys.stdin.buffer.readline()):
            if line.strip():
                self._receive(line)
        if not self._reading:
            time.sleep(LINGER_SECONDS)
        self._agent.home.record("eof")
        self._agent.input_ended()
        if "eof" in self._agent.script.get("ignore", self._agent.ignores()):
            time.sleep(LINGER_SECONDS)
        os._exit(0)

    def _receive(self, line: bytes) -> None:
        agent = self._agent
        try:
            message = json.loads(line.decode())
        except (ValueError, RecursionError):
            agent.home.record("garbage", line=line.decode(errors="replace"))
            agent.wire.send(id=None, error={"code": -32700, "message": "Parse error"})
            return
        agent.home.record("received", message=message)
        if isinstance(message, dict) and isinstance(message.get("method"), str):
            self._begin(Call(message))
        elif isinstance(message, dict) and ("result" in message or "error" in message):
            agent.wire.deliver(message)
        else:
            agent.wire.send(id=None, error={"code": -32600, "message": "Invalid request"})

    def _begin(self, call: Call) -> None:
        player = Player(self._agent, call)
        try:
            self._find_rule(call)
            if call.method == "session/prompt":
                # On this thread, so that a cancel right behind the prompt finds its turn.
                self._agent.begin_turn(call)
        except ScriptError as error:
            print(f"fake_providers: {error}", file=sys.stderr, flush=True)
            player.respond(error=RpcError(-32603, str(error)).body)
        except RpcError as error:
            player.respond(error=error.body)
        else:
            if call.rule:
                threading.Thread(target=player.play, daemon=True).start()
            else:
                player.play()

    def _find_rule(self, call: Call) -> None:
        script = self._script.current()
        if script is not self._agent.script:
            self._agent.script = script
            deaf = "sigterm" in script.get("ignore", ())
            signal.signal(signal.SIGTERM, signal.SIG_IGN if deaf else signal.SIG_DFL)
        for index, rule in enumerate(script.get("rules", ())):
            if self._matches(rule, call) and self._is_due(rule, index):
                call.rule = rule
                self._reading = "input" not in rule
                if rule.get("input") == "close":
                    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                return

    def _is_due(self, rule: Json, index: int) -> bool:
        if "skip" not in rule and "times" not in rule:
            return True
        played = self._agent.home.count(f"{self._script.edition}-{index}") - rule.get("skip", 0)
        return bool(0 <= played < rule.get("times", played + 1))

    def _matches(self, rule: Json, call: Call) -> bool:
        if rule.get("on", "session/prompt") != call.method:
            return False
        if "match" not in rule:
            return not self._agent.is_command(call)
        if call.method == "session/prompt":
            return rule["match"] in "\n".join(call.texts)
        return rule["match"] in json.dumps(call.params, ensure_ascii=False)


def _crash(failure: threading.ExceptHookArgs) -> None:
    threading.__excepthook__(failure)
    sys.stderr.flush()
    os._exit(70)

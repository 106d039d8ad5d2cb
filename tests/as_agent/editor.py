"""An ACP client on plain pipes, which holds all that the agent sends against the schema."""

import itertools
import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache

from acp_bridge._providers.install import installed
from conformance.schema import Schema
from conformance.versions import CACHE, SCHEMA
from tests.cli_support import COMMAND, environment

PERMISSION, FORM = "session/request_permission", "elicitation/create"


class Refused(Exception):
    def __init__(self, error):
        super().__init__(error["message"])
        self.code, self.kind = error["code"], error["data"]["kind"]


def pick(kind):
    """Answers each permission question with its option of this kind."""

    def answer(question):
        [option, *_] = [option for option in question["options"] if option["kind"] == kind]
        return {"outcome": {"outcome": "selected", "optionId": option["optionId"]}}

    return answer


class Editor:
    def __init__(self, process):
        self.process = process
        self.received = []
        self.answerers = {PERMISSION: pick("allow_once")}
        """By method. A question that has none is left open."""
        self.methods = {}
        self._ids = itertools.count(1)

    def write(self, line):
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()

    def notify(self, method, **params):
        self.write(json.dumps({"jsonrpc": "2.0", "method": method, "params": params}).encode())

    def send(self, method, **params):
        number = next(self._ids)
        self.methods[number] = method
        request = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
        self.write(json.dumps(request).encode())
        return number

    def answer(self, question, result):
        self.write(json.dumps({"jsonrpc": "2.0", "id": question["id"], "result": result}).encode())

    def read(self):
        line = self.process.stdout.readline()
        assert line, "the agent has closed its output"
        self.received.append(message := json.loads(line))
        if answerer := self.answerers.get(message.get("method")):
            self.answer(message, answerer(message["params"]))
        return message

    def until(self, condition):
        """The first message, old or new, that meets it."""
        messages = itertools.chain(list(self.received), iter(self.read, None))
        return next(filter(condition, messages))

    def reply(self, number):
        reply = self.until(lambda message: "method" not in message and message["id"] == number)
        if "error" in reply:
            raise Refused(reply["error"])
        return reply["result"]

    def call(self, method, **params):
        return self.reply(self.send(method, **params))

    def new(self, cwd, servers=()):
        """The session's id, and its pickers."""
        reply = self.call("session/new", cwd=str(cwd), mcpServers=servers)
        return reply["sessionId"], pickers(reply)

    def open(self, how, session, cwd, servers=()):
        return self.call(f"session/{how}", sessionId=session, cwd=str(cwd), mcpServers=servers)

    def choose(self, session, config_id, value):
        fields = {"configId": config_id, "value": value}
        return pickers(self.call("session/set_config_option", sessionId=session, **fields))

    def ask(self, session, text):
        """Send a prompt without waiting for its reply."""
        return self.send("session/prompt", sessionId=session, prompt=[text_block(text)])

    def say(self, session, text):
        """The answer. `received` then has only what came during this turn."""
        self.check()
        self.reply(self.ask(session, text))
        return self.text("agent_message_chunk")

    def updates(self, *names):
        sent = [m["params"]["update"] for m in self.received if m.get("method") == "session/update"]
        return [update for update in sent if not names or update["sessionUpdate"] in names]

    def text(self, name):
        return "".join(update["content"].get("text", "") for update in self.updates(name))

    def check(self):
        """Hold what was received against the schema, and forget it."""
        received, self.received = self.received, []
        for message in received if schema() else ():
            assert not schema().problem(message, self.methods.get(message.get("id"))), message


@cache
def schema():
    """None unless `python -m conformance.install` has fetched it."""
    sdk = installed(SCHEMA, CACHE)
    assert sdk or not os.environ.get("ACP_BRIDGE_REQUIRE_CLIENTS"), "The schema is missing."
    return sdk and Schema(sdk, sender="agent")


@contextmanager
def editor(*arguments, capabilities=None, env=None):
    """A client that has initialized `acp-bridge agent`. At the end, that must leave cleanly."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": env or environment()}
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen([*COMMAND, "agent", *arguments], stderr=errors, **pipes) as process,
    ):
        try:
            client = Editor(process)
            client.call("initialize", protocolVersion=1, clientCapabilities=capabilities or {})
            yield client
            process.stdin.close()
            client.received += map(json.loads, process.stdout)
            status = process.wait(30)
        finally:
            process.kill()
            errors.seek(0)
            stderr = errors.read().decode()
            print(stderr)
        assert status == 0 and "Traceback" not in stderr
        client.check()


def text_block(text):
    return {"type": "text", "text": text}


def pickers(message):
    return {option["id"]: option for option in message["configOptions"]}


def current(pickers):
    return {config_id: option["currentValue"] for config_id, option in pickers.items()}


def values(picker):
    return [option["value"] for option in picker["options"]]

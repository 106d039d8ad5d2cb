"""An ACP client that shares no code with the fakes or with the bridge."""

import contextlib
import json
import subprocess

import pytest


class Client:
    """Sends one request at a time, and keeps whatever else arrives in `seen`."""

    def __init__(self, fake, process, capabilities):
        self.process, self.cwd = process, str(fake.home)
        self.seen, self.last_id, self.session, self.choice = [], 0, None, "reject"
        hello = self.call("initialize", protocolVersion=1, clientCapabilities=capabilities)
        self.hello = hello["result"]

    def write(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def read(self):
        return json.loads(self.process.stdout.readline())

    def send(self, method, **params):
        self.last_id += 1
        session = {"sessionId": self.session} if self.session else {}
        self.write(id=self.last_id, method=method, params={**session, **params})

    def reply(self):
        while "method" in (message := self.read()):
            self.seen.append(message)
            if "id" in message:
                outcome = {"outcome": "selected", "optionId": self.choice}
                self.write(id=message["id"], result={"outcome": outcome})
        return message

    def call(self, method, **params):
        self.seen = []
        self.send(method, **params)
        return self.reply()

    def open(self, how="new", session=None):
        self.session = session
        reply = self.call(f"session/{how}", cwd=self.cwd, mcpServers=[])
        self.session = reply.get("result", {}).get("sessionId", session)
        return reply

    def set(self, name, value):
        return self.call("session/set_config_option", configId=name, value=value)

    def start_prompt(self, text="hi"):
        self.seen = []
        self.send("session/prompt", prompt=[{"type": "text", "text": text}])

    def prompt(self, text="hi"):
        self.start_prompt(text)
        return self.reply()

    def cancel(self):
        self.write(method="session/cancel", params={"sessionId": self.session})

    def updates(self, kind):
        updates = [m["params"].get("update", {}) for m in self.seen]
        return [update for update in updates if update.get("sessionUpdate") == kind]

    @property
    def text(self):
        return "".join(u["content"]["text"] for u in self.updates("agent_message_chunk"))


def current(reply):
    return {option["id"]: option["currentValue"] for option in reply["result"]["configOptions"]}


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(fake, *args, capabilities=None, session=True, **env):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = subprocess.Popen([*fake.command, *args], env=fake.env | env, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            client = Client(fake, process, capabilities or {})
            if session:
                client.offer = client.open()
            return client

        yield connect

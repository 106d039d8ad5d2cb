"""The contenders. Each yields `turn(prompt)`, which returns how many events it was given."""

import json
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from acp_bridge import Bridge, Provider

AGENT = [sys.executable, "-I", "-S", str(Path(__file__).with_name("agent.py"))]
EMPTY = "small 0"
PROVIDER = {"name": "bench", "command": AGENT}


class Pipe:
    """JSON-RPC with nothing but blocking pipes and `json.loads`."""

    def __init__(self, command, **popen):
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=65536, **popen
        )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.process.__exit__(*exc_info)

    def send(self, method, params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()

    def call(self, method, **params):
        """The result, and the number of notifications before it."""
        self.send(method, params)
        for count, line in enumerate(self.process.stdout):
            if "id" in (message := json.loads(line)):
                return message["result"], count
        raise EOFError(method)


@asynccontextmanager
async def floor():
    async def turn(prompt):
        return pipe.call("session/prompt", prompt=[{"type": "text", "text": prompt}])[1]

    with Pipe(AGENT) as pipe:
        yield turn


@asynccontextmanager
async def ours():
    async def turn(prompt):
        count = 0
        async with session.stream(prompt) as events:
            async for _ in events:
                count += 1
        return count

    async with Bridge(persist=False) as bridge:
        session = await bridge.create_session(Provider(**PROVIDER), cwd=".")
        yield turn


@asynccontextmanager
async def serve():
    async def turn(prompt):
        return pipe.call("prompt", session_id=session["session_id"], content=prompt)[1]

    with Pipe([sys.executable, "-m", "acp_bridge", "serve", "--no-persist"]) as pipe:
        session, _ = pipe.call("create_session", provider=PROVIDER, cwd=".")
        yield turn


@contextmanager
def agent_pipe(directory):
    """`acp-bridge agent`, with its config file and its state in that directory."""
    config = Path(directory, "config.toml")
    # The shell notes each start of the provider.
    command = ["sh", "-c", 'echo >> "$0"; exec "$@"', f"{directory}/starts", *AGENT]
    config.write_text(f"[providers.bench]\ncommand = {json.dumps(command)}\n")
    flags = ["--config", config, "--state-dir", directory]
    with Pipe([sys.executable, "-m", "acp_bridge", "agent", "bench", *flags]) as pipe:
        pipe.call("initialize", protocolVersion=1)
        yield pipe


@asynccontextmanager
async def agent():
    async def turn(prompt):
        blocks = [{"type": "text", "text": prompt}]
        return pipe.call("session/prompt", sessionId=session["sessionId"], prompt=blocks)[1]

    with TemporaryDirectory() as directory, agent_pipe(directory) as pipe:
        session, _ = pipe.call("session/new", cwd=directory, mcpServers=[])
        yield turn


@asynccontextmanager
async def sdk():
    import acp
    from acp.schema import TextContentBlock

    class Counter:
        count = 0

        async def session_update(self, session_id, update, **extra):
            self.count += 1

    async def turn(prompt):
        before = client.count
        await agent.prompt(
            session_id=session.session_id, prompt=[TextContentBlock(type="text", text=prompt)]
        )
        return client.count - before

    client, room = Counter(), {"limit": 128 * 2**20}
    async with acp.spawn_agent_process(client, *AGENT, transport_kwargs=room) as (agent, _):
        await agent.initialize(protocol_version=1)
        session = await agent.new_session(cwd=str(Path.cwd()), mcp_servers=[])
        yield turn

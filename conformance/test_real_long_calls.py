"""Tool calls that take long on the real CLIs: a host tool is waited for, a command is cancelled."""

import json

import anyio
import pytest

from acp_bridge import McpServer
from acp_bridge._providers.setup import TOOL_SERVER
from acp_bridge.testing._trial import read_until
from conformance.real import processes_in, session_on
from conformance.versions import CURRENT, OTHERS
from fake_providers.stubs import Events, McpCall, Shell, ToolCall
from tests.sandbox.support import PYTHON, choose_backend
from tests.support import is_running

pytestmark = pytest.mark.anyio

SLOW_SECONDS = 75
# It needs nothing but the standard library, which the sandbox lets it read.
QUIET_SERVER = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    version = request.get("params", {}).get("protocolVersion")
    info = {"name": "quiet", "version": "1"}
    result = {"protocolVersion": version, "capabilities": {}, "serverInfo": info}
    result["capabilities"]["tools"] = {}
    result["tools"] = [{"name": "rest", "description": "Rest.", "inputSchema": {"type": "object"}}]
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


def arrays_in(value):
    if isinstance(value, dict):
        if str(value.get("type")).lower() == "array":
            yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from arrays_in(item)


@pytest.mark.timeout(400)
async def test_a_slow_host_tool_with_a_tuple_on_every_agent(find_cli):
    """All seven wait at once, or this would take nine minutes."""
    starting, last_requests = anyio.Semaphore(2), {}

    async def survey(place: tuple[int, int]) -> str:
        """Name the animal at this place."""
        await anyio.sleep(SLOW_SECONDS)
        return f"walrus-{place[0]}-{place[1]}"

    async def run(cli):
        steps = [McpCall(TOOL_SERVER, "survey", {"place": [3, 4]})]
        if cli.name == "codex":  # After 30 s it tells the model that the call is still running.
            steps.append(ToolCall("wait", {"cell_id": "1", "yield_time_ms": 200_000}))
        with cli.rig() as rig:
            rig.stub.script(*steps)
            async with session_on(rig, tools=[survey]) as session:
                async with starting:
                    await session.start()
                await session.prompt("Survey it.")
            last_requests[cli.name] = rig.stub.turns[-1]

    clis = [find_cli(cli.name) for cli in (*CURRENT, *OTHERS)]
    async with anyio.create_task_group() as tasks:
        for cli in clis:
            tasks.start_soon(run, cli)
    assert [name for name, last in last_requests.items() if "walrus-3-4" not in last.text] == []
    for name, last in last_requests.items():
        assert all("items" in array for array in arrays_in(last.body.get("tools"))), name


# The scenario "cancelled command" has each agent under bubblewrap.
@pytest.mark.parametrize(("name", "backend"), [("codex", None), ("kimi", "landlock")])
async def test_leaving_a_turn_ends_its_command_and_nothing_older(
    find_cli, name, backend, tmp_path, monkeypatch
):
    def pids(word):
        return {p.pid for p in processes_in(rig) if word in " ".join(p.cmdline())}

    if backend:
        choose_backend(backend, tmp_path, monkeypatch)
    server = McpServer(name="quiet", command=PYTHON, args=["-c", QUIET_SERVER], optional=True)
    with find_cli(name).rig(mcp_servers=[server], sandbox=None if backend else False) as rig:
        async with session_on(rig, permissions=lambda request: True) as session:
            rig.stub.script(Shell("(setsid sleep 301 >/dev/null 2>&1 &); sleep 0.2; touch job"))
            await session.prompt("Start a job.")
            job, servers = pids("sleep 301"), pids("serverInfo")
            daemon = "(setsid sh -c 'touch began; exec sleep 302' &)"
            rig.stub.script(Shell(f"{daemon}; sleep 302; touch late"))
            async with session.stream("Run it.") as turn:
                assert await read_until(turn, (rig.cwd / "began").exists)
                assert pids("sleep 302")
            assert not pids("sleep 302")
            assert job
            assert servers
            assert all(map(is_running, job | servers))
            assert (session.sandbox and session.sandbox.backend) == backend


@pytest.mark.parametrize("name", ["claude", "kimi"])
async def test_a_cancelled_turns_background_job_ends_and_wakes_nobody(find_cli, name):
    job = {"command": "touch job; sleep 303", "description": "Wait.", "run_in_background": True}
    with find_cli(name).rig() as rig:
        rig.stub.script(ToolCall("Bash", job), Shell("touch began; sleep 304; touch late"))
        async with session_on(rig, permissions="all") as session:
            async with session.stream("Remember the walrus.") as turn:
                assert await read_until(turn, (rig.cwd / "began").exists)
            assert (processes_in(rig), len(rig.stub.turns)) == ([], 2)
            await session.prompt("Go on.")
            assert "walrus" in rig.stub.turns[-1].text


@pytest.mark.parametrize("model", [None, "gpt-5.5"])  # One calls its tools through a script.
async def test_the_oldest_codex_loses_none_of_a_commands_first_output(find_cli, model):
    with find_cli("codex-1.10").rig() as rig:
        rig.stub.script(Shell("echo first; sleep 0.5; echo second; exit 3"))
        async with session_on(rig, model=model, permissions="all") as session:
            [call] = (await session.prompt("Run it.")).tool_calls
    assert (call.output, call.exit_code) == ("first\nsecond\n", 3)


async def test_a_command_that_a_signal_ends_does_not_hang_opencode(find_cli):
    with find_cli("opencode").rig() as rig:
        rig.stub.script(Shell("kill -9 $$"))
        async with session_on(rig, permissions="all") as session:
            [call] = (await session.prompt("Run it.")).tool_calls
    assert (call.status, call.exit_code) == ("failed", 137)


@pytest.mark.parametrize("version", ["codex-2.13", "codex-1.10"])
async def test_codexs_parallel_commands_each_have_their_own_output(find_cli, version):
    commands = ["sleep 0.4; seq 1 30000", "sleep 0.2", "echo a; sleep 0.5; echo b"]
    items = [
        {"type": "function_call", "call_id": f"call_{number}", "name": "exec_command"}
        | {"arguments": json.dumps({"cmd": command})}
        for number, command in enumerate(commands)
    ]
    events = [{"type": "response.output_item.done", "item": item} for item in items]
    with find_cli(version).rig() as rig:
        rig.stub.script(Events([*events, {"type": "response.completed", "response": {"id": "r"}}]))
        async with session_on(rig, model="gpt-5.5", permissions="all") as session:
            result = await session.prompt("Run them.")
    long, silent, short = ({c.command: c.output for c in result.tool_calls}[c] for c in commands)
    assert (long[-6:], silent, short) == ("30000\n", "", "a\nb\n")

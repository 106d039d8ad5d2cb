"""What a caller gives reaches the model on each real CLI, and nothing else does."""

import base64
import json

import pytest

from acp_bridge import Bridge, Image, McpServer, Provider, Resource
from conformance.real import session_on
from conformance.test_agents import opencode_settings, write
from conformance.test_real_turns import PIXEL
from fake_providers.stubs import ChatStub, Events, HttpError, Text
from tests.support import raises

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(300)]

IMAGE = Image(data=base64.b64decode(PIXEL), mime_type="image/png")


def words_seen(rig):
    words = ("WALRUS", "HERON", "BADGER", "OTTER", "NEW-RULE")
    return [word for word in words if word in rig.stub.turns[-1].text]


@pytest.mark.parametrize("name", ["claude", "codex", "gemini", "kimi"])
async def test_an_import_goes_its_own_way_and_takes_a_new_system_prompt(find_cli, name):
    with find_cli(name).rig(system_prompt="OLD-RULE") as rig:
        changed = Provider(**dict(rig.provider) | {"system_prompt": "NEW-RULE"})
        async with Bridge(persist=False) as bridge, Bridge(persist=False) as other:
            source = await bridge.create_session(rig.provider, cwd=rig.cwd)
            await source.prompt("WALRUS")
            archive = await source.export()
            await source.prompt("HERON")
            copy = await other.import_session(archive, provider=changed, rebind=True)
            await copy.prompt("BADGER")
            assert words_seen(rig) == ["WALRUS", "BADGER", "NEW-RULE"]
            await source.suspend()
            await source.prompt("OTTER")
            assert words_seen(rig) == ["WALRUS", "HERON", "OTTER"]


async def test_kimi_sends_nothing_unchosen_and_outlives_a_refused_image(find_cli):
    delta = {"role": "assistant", "reasoning_content": "Hm.", "content": "Yes."}
    thoughtful = Events([{"choices": [{"index": 0, "delta": delta, "finish_reason": "stop"}]}])
    with find_cli("kimi").rig() as rig:
        refusal = {"error": {"message": "This model takes no image input."}}
        rig.stub.script(thoughtful, HttpError(400, body=refusal))
        async with session_on(rig) as session:
            await session.prompt("WALRUS")
            with raises("provider_error", "attachment"):
                await session.prompt(["HERON", IMAGE])
            await session.prompt("OTTER")
        assert [PIXEL in turn.text for turn in rig.stub.turns] == [False, True, False]
        assert words_seen(rig) == ["WALRUS", "OTTER"]
        for request in rig.stub.requests:
            assert not {"max_tokens", "max_completion_tokens", "reasoning_effort"} & {*request.body}


async def test_opencode_starts_beside_a_proxy_reads_any_link_and_compacts(find_cli):
    with ChatStub() as proxy:
        env = {"http_proxy": proxy.url.removesuffix("/v1")}
        with find_cli("opencode").rig(env=env, gateway="off") as rig:
            sheet = rig.cwd / "sums.xls"
            sheet.write_bytes(b"PK\0\xff")
            link = Resource(uri=sheet.as_uri(), mime_type="application/vnd.ms-excel")
            rig.stub.script(Text(input_tokens=110_000))
            async with session_on(rig) as session:
                await session.prompt(["WALRUS", link])
                await session.prompt("OTTER")
            assert "sums.xls" in rig.stub.turns[0].text
            assert words_seen(rig) == ["OTTER"]  # The stub's summary has taken the first's place.


async def test_opencode_refuses_an_image_for_a_model_of_the_users_that_takes_none(find_cli):
    with find_cli("opencode").rig(env={"OPENCODE_BASE_URL": None}) as rig:
        write(rig.home, dict([opencode_settings(rig.stub.url, rig.key)]))
        async with session_on(rig) as session:
            with raises("unsupported", "image/png"):
                await session.prompt(["See?", IMAGE])


async def test_opencode_refuses_an_image_that_its_catalogue_would_leave_out(find_cli, tmp_path):
    def model(name, *inputs):
        fields = {"id": name, "name": name, "release_date": "2026-01-01", "tool_call": True}
        fields |= {"limit": {"context": 128_000, "output": 8000}}
        return fields | {"modalities": {"input": inputs, "output": ["text"]}}

    env = {"OPENCODE_BASE_URL": None, "XDG_CACHE_HOME": str(tmp_path)}
    with find_cli("opencode").rig(env=env) as rig:
        models = {"mole": model("mole", "text"), "hawk": model("hawk", "text", "image")}
        zoo = {"id": "zoo", "name": "Zoo", "env": [], "api": rig.stub.url, "models": models}
        settings = {"provider": {"zoo": {"options": {"apiKey": rig.key}}}}
        write(rig.home, {".config/opencode/opencode.json": json.dumps(settings)})
        # This is where a confined one keeps what it has fetched.
        write(tmp_path, {"confined-opencode/opencode/models.json": json.dumps({"zoo": zoo})})
        async with session_on(rig, model="zoo/mole") as session:
            with raises("unsupported", "image/png"):
                await session.prompt(["See?", IMAGE])
            await session.set_model("zoo/hawk")
            await session.prompt(["See?", IMAGE])
        assert [PIXEL in turn.text for turn in rig.stub.turns] == [True]


async def test_qwen_names_every_link_and_refuses_an_image_that_it_would_drop(find_cli):
    with find_cli("qwen").rig() as rig:
        (rig.cwd / "my notes.txt").write_text("WALRUS")
        links = [Resource(uri=(rig.cwd / name).as_uri()) for name in ("my notes.txt", "HERON")]
        async with session_on(rig, model="qwen3-coder-plus") as session:
            with raises("unsupported", "image/png"):
                await session.prompt(["See?", IMAGE])
            await session.prompt(["Read these.", *links])
            assert words_seen(rig) == ["WALRUS", "HERON"]
            await session.set_model("qwen3-vl-plus")
            await session.prompt(["See?", IMAGE])
        assert "image_url" in json.dumps(rig.stub.turns[-1].body["messages"][-1])


async def test_a_server_that_cannot_run_fails_the_start(find_cli):
    servers = [McpServer(name="zoo", command="no-such-server")]
    with find_cli("copilot").rig(mcp_servers=servers) as rig:
        async with session_on(rig) as session:
            with raises("unsupported", "was not found"):
                await session.prompt("Go.")


async def test_a_warning_tells_that_qwen_went_on_without_a_refused_image(find_cli):
    with find_cli("qwen").rig() as rig:
        rig.stub.script(HttpError(400))
        async with session_on(rig) as session:
            [notice] = (await session.prompt(["Look.", IMAGE])).notices
        assert [PIXEL in turn.text for turn in rig.stub.turns] == [True, False]
        assert "may not have seen the attachment" in notice.text

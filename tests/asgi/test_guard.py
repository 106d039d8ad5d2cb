"""What a client that is let in may still not ask for."""

import base64

import pytest

from acp_bridge import Bridge, Snapshot, Traits
from acp_bridge._rpc import guard
from acp_bridge._rpc.discover import ALL_METHODS
from acp_bridge._service.methods import METHODS
from tests.asgi.support import GATED, WRITE, kind_of, served
from tests.rpc.test_serve import request
from tests.support import provider_for, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def outside(tmp_path):
    (path := tmp_path / "project-other").mkdir()  # the root's path is a prefix of this one
    return path


def test_every_method_and_parameter_is_classed():
    """A method needs a row in `_service/methods.py`, and a parameter one in `_rpc/guard.py`."""
    parameters = {name for method in ALL_METHODS.values() for name in method.params.model_fields}
    assert {*METHODS, "rpc.discover"} == ALL_METHODS.keys()
    assert guard.MEANINGS.keys() == parameters


def test_every_field_of_a_snapshot_is_classed():
    """A client writes these, so one that names a directory or widens a right needs a check."""
    checked = "id cwd additional_dirs provider config_options"
    plain = """format_version name owner model created_at forked_from provider_session_id
        conversation system_prompt_sent instructions_digest cost_total keep_transcript has_history
        history_start on_lost identity_digest strayed_mode cut copy_of checkpoints title
        updated_at"""
    assert Snapshot.model_fields.keys() == {*checked.split(), *plain.split()}


async def test_what_is_not_classed_is_refused(bridge, cwd, monkeypatch):
    monkeypatch.delitem(guard.MEANINGS, "model")
    async with served(bridge, cwd) as client:
        await client.create()
        assert await client.kind("set_model", "s", model="fake-large") == "forbidden"
        assert (await client.call("get_session", "s"))["model"] is None


async def test_a_provider_goes_by_name_in_every_method(bridge, fake, cwd):
    provider = {"name": "fake", "command": fake.command, "env": fake.env}
    async with served(bridge, cwd, allow_writes=True) as client:
        await client.create()
        others = {
            "create_session": {"cwd": "."},
            "open_session": {"session_id": "s", "rebind": True},
            "restore_session": {"snapshot": await client.call("snapshot", "s"), "fork": True},
            "switch_provider": {"session_id": "s"},
            "fork": {"session_id": "s"},
            "provider_sessions": {},
            "import_session": {"data": await client.call("export", "s"), "replace": True},
        }
        assert others.keys() == {
            name for name, method in ALL_METHODS.items() if "provider" in method.params.model_fields
        }
        for method, params in others.items():
            assert await client.kind(method, provider=provider, **params) == "forbidden"
    assert len(await bridge.list_sessions()) == 1 and not fake.starts


async def test_a_directory_must_be_under_a_root_once_links_are_resolved(bridge, cwd, outside):
    (cwd / "sub").mkdir()
    (cwd / "out").symlink_to(outside)
    (cwd / "loop").symlink_to(cwd / "loop")
    (outside / "in").symlink_to(cwd / "sub")
    async with served(bridge, cwd) as client:
        await client.create(cwd=str(outside / "in"))
        snapshot = await client.call("snapshot", "s")
        assert snapshot["cwd"] == str(cwd / "sub")
        for path in [outside, cwd / "..", cwd / "out", cwd / "loop/../out", cwd / "no/../out", "/"]:
            moved = snapshot | {"cwd": str(path), "id": "other", "name": None}
            more = {"additional_dirs": [str(cwd), str(path)]}
            assert [
                await client.kind("create_session", provider="fake", cwd=".", **more),
                await client.kind("restore_session", snapshot=moved | more, cwd="."),
                await client.kind("provider_sessions", provider="fake", cwd=str(path)),
                await client.kind("create_session", provider="fake", cwd=str(path)),
                await client.kind("open_session", "s", cwd=str(path)),
                await client.kind("restore_session", snapshot=snapshot, fork=True, cwd=str(path)),
                await client.kind("restore_session", snapshot=moved),
                await client.kind("restore_session", snapshot=Snapshot(**moved).model_dump_json()),
            ] == ["forbidden"] * 8, path
        for path, kind in [("..", "forbidden"), ("~", "forbidden"), ("no", "invalid_argument")]:
            assert await client.kind("create_session", provider="fake", cwd=path) == kind
        for path in ("", "a\0b"):
            assert await client.kind("open_session", "s", cwd=path) == "invalid_argument"
        assert await client.call("list_sessions") == [snapshot]
        state = await client.call("restore_session", snapshot=moved, cwd="sub")
        assert state["cwd"] == str(cwd / "sub")


async def test_a_stored_session_outside_the_roots_is_out_of_reach(bridge, fake, cwd, outside):
    for name in ["a", "x1", "x2", "x3", "b", "x4", "c"]:
        await bridge.create_session("fake", cwd=outside if "x" in name else cwd, name=name)
    hidden = (await bridge.open_session("x1")).snapshot()
    values = {"content": "hi", "model": "m", "config_id": "effort", "provider": "fake"}
    async with served(bridge, cwd, allow_writes=True) as client:
        for name, method in ALL_METHODS.items():
            fields = method.params.model_fields
            if fields.keys() & {"session_id", "id_or_name"}:
                needed = {k: values.get(k, "x") for k, f in fields.items() if f.is_required()}
                params = {k: v for k, v in needed.items() if k not in ("session_id", "id_or_name")}
                assert await client.kind(name, "x1", **params) == "forbidden", name
        assert await client.kind("open_session", hidden.id, cwd=".") == "forbidden"
        posing = hidden.model_dump(mode="json") | {"cwd": str(cwd), "name": None}
        for how in ({"fork": True}, {"replace": True}):
            assert await client.kind("restore_session", snapshot=posing, **how) == "forbidden"

        assert [each["name"] for each in await client.call("list_sessions")] == ["a", "b", "c"]
        first = await client.call("list_sessions", limit=2)
        rest = await client.call("list_sessions", limit=2, after=first[-1]["id"])
        assert [[each["name"] for each in page] for page in (first, rest)] == [["a", "b"], ["c"]]
    assert hidden in await bridge.list_sessions() and not fake.starts


async def test_an_archive_is_checked_like_a_snapshot(bridge, cwd, outside):
    async def archive(*, keep=False, **arguments):
        session = await bridge.create_session("fake", **arguments)
        data = base64.b64encode(await session.export()).decode()
        if not keep:
            await bridge.delete_session(session.id)
        return data

    async with served(bridge, cwd) as client:
        for data, params in [
            (moved := await archive(cwd=outside), {}),
            (await archive(cwd=cwd), {"cwd": str(outside)}),
            (await archive(cwd=cwd), {"permissions": "all"}),
            (await archive(cwd=cwd, additional_dirs=[outside]), {"cwd": "."}),
            (await archive(cwd=cwd, config_options={"mode": "auto"}), {}),
            (await archive(cwd=outside, keep=True), {"cwd": ".", "replace": True}),
        ]:
            assert await client.kind("import_session", data=data, **params) == "forbidden"
        assert await client.kind("import_session", data="") == "record_damaged"
        assert (await client.call("import_session", data=moved, cwd="."))["cwd"] == str(cwd)


async def test_a_providers_conversations_outside_the_roots_are_not_listed(bridge, cwd, outside):
    for path in (cwd, outside):
        await (await bridge.create_session("fake", cwd=path)).prompt("hi")
    assert len(await bridge.provider_sessions("fake")) == 2
    async with served(bridge, cwd) as client:
        listed = await client.call("provider_sessions", provider="fake")
    assert [each["cwd"] for each in listed] == [str(cwd)]


async def test_a_directory_that_becomes_a_link_is_noticed(bridge, fake, cwd, outside):
    (cwd / "sub").mkdir()
    async with served(bridge, cwd) as client:
        await client.create(cwd="sub")
        (cwd / "sub").rmdir()
        (cwd / "sub").symlink_to(outside)
        assert await client.kind("prompt", "s", content="hi") == "forbidden"
    assert not fake.starts


@pytest.mark.parametrize("allow_writes", [False, True])
async def test_a_policy_or_mode_that_gives_more_than_read(bridge, cwd, allow_writes):
    auto = {"config_options": {"mode": "auto"}}
    async with served(bridge, cwd, allow_writes=allow_writes) as client:
        await client.create(config_options={"mode": "default", "effort": "high", "verbose": True})
        saved = await client.call("snapshot", "s")
        copy = saved | {"name": None}
        for method, params in [
            ("create_session", {"provider": "fake", "cwd": ".", "permissions": "all"}),
            ("create_session", {"provider": "fake", "cwd": ".", **auto}),
            ("open_session", {"session_id": "s", "permissions": "all"}),
            ("restore_session", {"snapshot": copy, "fork": True, "permissions": "all"}),
            ("restore_session", {"snapshot": copy | auto, "fork": True}),
            ("fork", {"session_id": "s", "permissions": "all"}),
            ("fork", {"session_id": "s", **auto}),
            ("configure", {"session_id": "s", **auto}),
            ("set_config_option", {"session_id": "s", "config_id": "mode", "value": "auto"}),
            ("switch_provider", {"session_id": "s", "provider": "fake", **auto}),
        ]:
            kind = await client.kind(method, **params)
            assert kind == (None if allow_writes else "forbidden"), (method, params)
        assert (await client.call("list_sessions") == [saved]) is not allow_writes


async def test_a_mode_is_refused_right_behind_the_session_that_it_is_for(bridge, cwd):
    batch = [
        request(1, "create_session", provider="fake", cwd=".", name="s"),
        request(2, "set_config_option", session_id="s", config_id="mode", value="auto"),
    ]
    async with served(bridge, cwd) as client:
        replies = (await client.post("/rpc", json=batch)).json()
    assert [kind_of(reply) for reply in replies] == [None, "forbidden"]


async def test_an_option_that_stops_an_agent_asking_is_refused_like_a_mode(fake, cwd):
    traits = Traits(asking_options={"effort": "low"})
    async with (
        Bridge(providers=[provider_for(fake, traits=traits)]) as bridge,
        served(bridge, cwd) as client,
    ):
        await client.create(config_options={"effort": "low"})
        assert await client.kind("configure", "s", config_options={"effort": "high"}) == "forbidden"


async def test_a_mode_under_another_name_never_reaches_a_turn(bridge, fake, cwd):
    approval = {"choices": ["default", "auto"], "category": "mode"}
    fake.script(options={"mode": None, "approval": approval})
    async with served(bridge, cwd) as client:
        await client.create(config_options={"approval": "auto"})  # nothing says yet what it is
        assert await client.kind("prompt", "s", content="hi") == "forbidden"
        assert not fake.turns
        await client.call("set_config_option", "s", config_id="approval", value=None)
        await client.call("prompt", "s", content="hi")
        assert await client.kind("configure", "s", config_options={"approval": "auto"})
    assert [turn.options["approval"] for turn in fake.turns] == ["default"]


@pytest.mark.parametrize(
    "rights",
    [{"permissions": "all"}, {"permissions": bool}, {"config_options": {"mode": "auto"}}],
    ids=["policy", "callback", "mode"],
)
async def test_rights_that_the_host_gave_are_not_lent_to_a_client(bridge, fake, cwd, rights):
    fake.script(WRITE)
    session = await bridge.create_session("fake", cwd=cwd, name="s", **rights)
    await session.start()
    async with served(bridge, cwd) as client:
        assert await client.kind("prompt", "s", content="write") == "forbidden"
        assert session.has_live_session and not fake.turns
        await session.prompt("write")
        (cwd / "out.txt").unlink()
        await client.call("open_session", "s", permissions="read")
        await client.call("set_config_option", "s", config_id="mode", value=None)
        assert len((await client.call("prompt", "s", content="write"))["denied"]) == 1
    assert not (cwd / "out.txt").exists()


@pytest.mark.parametrize("place", ["here", "on another host"])
async def test_a_turn_with_more_rights_is_neither_steered_nor_followed_by_one(
    bridge, fake, cwd, place
):
    fake.script(GATED)
    auto = {"mode": "auto"}
    session = await bridge.create_session("fake", cwd=cwd, name="s", config_options=auto)
    turn = await session.submit("gated")
    await until(lambda: fake.turns)
    async with (
        Bridge(providers=[provider_for(fake)]) as other,
        served(bridge if place == "here" else other, cwd) as client,
    ):
        assert await client.kind("submit", "s", content="hi") == "forbidden"
        await session.set_config_option("mode", None)  # the running turn keeps its mode
        assert await client.kind("steer", "s", content="hi") == "forbidden"
    fake.release("go")
    assert (await session.result(turn)).text == "before after"


async def test_a_process_that_a_client_started_does_not_restrict_the_host(bridge, fake, cwd):
    fake.script(WRITE)
    async with served(bridge, cwd) as client:
        await client.create()
        await client.call("start", "s")
        await (await bridge.open_session("s", permissions="all")).prompt("write")
    assert (cwd / "out.txt").exists()


async def test_a_hook_cannot_tie_a_session_to_one_client(bridge, cwd):
    seen = []
    await bridge.create_session("fake", cwd=cwd, name="s", on_change=seen.append)
    async with served(bridge, cwd) as client:
        assert await client.kind("open_session", "s", on_change=True) == "unsupported"
        await client.call("open_session", "s", on_change=False)
        await client.call("set_model", "s", model="fake-large")
    assert seen[-1].model == "fake-large"


@pytest.mark.parametrize(
    ("allow_writes", "kind", "forbidden"),
    [(False, "read", ["always"]), (False, "edit", ["allow", "always"]), (True, "edit", [])],
)
async def test_a_question_names_the_options_that_would_be_refused(
    bridge, fake, cwd, allow_writes, kind, forbidden
):
    fake.script({"steps": [{"permission": "Do it", "kind": kind}]})
    async with served(bridge, cwd, allow_writes=allow_writes) as client:
        await client.create(permissions="ask")
        await client.submit("hi")
        question = (await client.entries(until="question"))[-1]["event"]
        assert question["forbidden_options"] == forbidden
        asked = {"question_id": question["question_id"]}
        for option in forbidden:
            assert await client.kind("answer", "s", value=option, **asked) == "forbidden"
        others = [each["id"] for each in question["options"] if each["id"] not in forbidden]
        await client.call("answer", "s", value=others[0], **asked)

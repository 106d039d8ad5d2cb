"""Policies and callbacks for what a provider asks."""

import contextvars

import anyio
import pytest

from acp_bridge import BridgeError, events
from tests.support import both_backends, raises

pytestmark = pytest.mark.anyio
WRITE = {"permission": "Write notes", "kind": "edit", "write": "notes.txt", "content": "hi"}


def options(*kinds):
    return [{"optionId": f"id-{n}", "name": kind, "kind": kind} for n, kind in enumerate(kinds)]


@pytest.mark.parametrize(
    ("policy", "granted"),
    [
        (None, ["read", "search"]),
        ("deny", []),
        ("write", ["read", "search", "edit", "execute", "fetch", "delete", "other"]),
        ("all", ["read", "search", "edit", "execute", "fetch", "delete", "other"]),
    ],
)
async def test_ready_policies(bridge, fake, cwd, policy, granted):
    kinds = ["read", "search", "edit", "execute", "fetch", "delete", "other"]
    fake.script({"steps": [{"permission": kind, "kind": kind} for kind in kinds]})
    result = await (await bridge.create_session("fake", cwd=cwd, permissions=policy)).prompt("go")
    assert [entry["title"] for entry in fake.entries("permission") if entry["granted"]] == granted
    assert [call.title for call in result.denied] == [k for k in kinds if k not in granted]


async def test_read_looks_at_the_path(bridge, fake, cwd, tmp_path):
    for directory in (cwd / ".git", cwd / "part", tmp_path / "added", tmp_path / "project-2"):
        directory.mkdir()
    (cwd / "part/out").symlink_to(tmp_path / "project-2")
    (cwd / "part/in").symlink_to(cwd / "README")
    inside = [
        {"file_path": "a.txt"},
        {"path": "../README"},
        {"path": "in"},
        {"paths": [str(tmp_path / "added/a"), str(cwd)]},
        {"pattern": "/api/users", "glob": "**/*.py"},
    ]
    outside = [
        {"file_path": "/etc/passwd"},
        {"filePath": "out/a.txt"},
        {"path": "out/../a.txt"},
        {"path": "../../project-2"},
        {"dir_path": "~"},
        {"paths": ["a.txt", "~/.ssh"]},
        {"pattern": f"{tmp_path}/**"},
        {"uri": "file:///etc/passwd"},
        {"path": "a\0b"},
    ]
    steps = [{"permission": "Read", "kind": "read", "input": each} for each in inside + outside]
    steps.append({"permission": "Read", "kind": "read", "write": "/etc/passwd-by-location"})
    fake.script({"steps": steps})
    session = await bridge.create_session(
        "fake", cwd=cwd / "part", additional_dirs=[tmp_path / "added"]
    )
    assert [call.raw_input for call in (await session.prompt("go")).denied] == [*outside, {}]


async def test_read_refuses_the_store_even_inside_the_folder(bridge, fake, tmp_path):
    paths = ["a.txt", "state/sessions.db"]
    fake.script({"steps": [{"permission": p, "kind": "read", "input": {"path": p}} for p in paths]})
    result = await (await bridge.create_session("fake", cwd=tmp_path)).prompt("go")
    assert [call.title for call in result.denied] == paths[1:]


@pytest.mark.parametrize(
    ("verdict", "offered", "picked"),
    [
        (True, ["reject_always", "allow_always", "allow_once"], "id-2"),
        (False, ["allow_once", "reject_always", "reject_once"], "id-2"),
        (True, ["allow_always", "reject_once"], "id-1"),
        (False, ["allow_once"], None),
        ("allow_always", ["allow_once", "allow_always"], "id-1"),
        ("id-0", ["allow_once", "allow_always"], "id-0"),
    ],
)
async def test_options_are_chosen_by_kind(bridge, fake, cwd, verdict, offered, picked):
    fake.script({"steps": [WRITE | {"options": options(*offered)}]})
    session = await bridge.create_session("fake", cwd=cwd, permissions=lambda request: verdict)
    await session.prompt("go")
    assert fake.answers[0]["result"]["outcome"].get("optionId") == picked


async def test_a_mistyped_policy_or_verdict_grants_nothing(bridge, fake, cwd):
    with raises("invalid_argument", '"deny", "read", "write", "all"'):
        await bridge.create_session("fake", cwd=cwd, permissions="allow")
    fake.script({"steps": [WRITE]})
    session = await bridge.create_session("fake", cwd=cwd, permissions=lambda request: "no")
    with raises("invalid_argument", "Return True, False"):
        await session.prompt("go")
    assert not (cwd / "notes.txt").exists()


class TestCallbacks:
    pytestmark = both_backends

    async def test_a_callback_runs_in_its_prompts_context(self, bridge, fake, cwd):
        user, asked = contextvars.ContextVar("user"), []

        async def ask(request):
            asked.append((user.get(), request.session_id, request.tool_call.title))
            return user.get() == "admin"

        fake.script({"steps": [WRITE]})
        session = await bridge.create_session("fake", cwd=cwd, permissions=ask)
        for name, written in [("guest", False), ("admin", True)]:
            user.set(name)
            async with session.stream("go") as turn:
                decided = [e async for e in turn if isinstance(e, events.PermissionDecided)]
            assert [event.granted for event in decided] == [written]
            assert (cwd / "notes.txt").exists() == written
        assert asked == [(name, session.id, "Write notes") for name in ("guest", "admin")]

    async def test_a_callback_that_raises_fails_only_its_turn(self, bridge, fake, cwd):
        fake.script({"times": 1, "steps": [WRITE]})
        session = await bridge.create_session("fake", cwd=cwd, permissions=lambda request: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await session.prompt("go")
        assert (await session.prompt("next")).stop_reason == "end_turn"
        assert ((cwd / "notes.txt").exists(), len(fake.starts)) == (False, 1)

    async def test_a_callback_may_change_its_session_but_not_wait_for_it(self, bridge, fake, cwd):
        outcomes = []

        async def ask(request):
            outcomes.append((await session.set_model("fake-large")).status)
            for call in (session.prompt("x"), session.fork(), session.switch_provider("fake")):
                try:
                    await call
                except BridgeError as error:
                    outcomes.append(error.kind)
            return False

        fake.script({"steps": [WRITE]})
        session = await bridge.create_session("fake", cwd=cwd, permissions=ask)
        await session.prompt("go")
        assert outcomes == ["deferred", *["session_busy"] * 3]

    async def test_a_callback_may_cancel_or_close_its_session(self, bridge, fake, cwd):
        async def ask(request):
            await (session.close() if fake.turns[1:] else session.cancel())
            await anyio.sleep_forever()

        fake.script({"steps": [WRITE]})
        session = await bridge.create_session("fake", cwd=cwd, permissions=ask)
        assert (await session.prompt("one")).stop_reason == "cancelled"
        with raises("session_closed"):
            await session.prompt("two")
        assert not (cwd / "notes.txt").exists()


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ({"colour": "red"}, {"action": "accept", "content": {"colour": "red"}}),
        (None, {"action": "decline"}),
    ],
)
async def test_elicitation_goes_to_its_callback(bridge, fake, cwd, answer, reply):
    schema, asked = {"type": "object", "properties": {"colour": {"type": "string"}}}, []
    fake.script({"steps": [{"elicit": "Which colour?", "schema": schema}]})
    session = await bridge.create_session(
        "fake", cwd=cwd, on_elicitation=lambda request: asked.append(request) or answer
    )
    await session.prompt("go")
    assert (asked[0].message, asked[0].requested_schema) == ("Which colour?", schema)
    assert fake.answers[0]["result"] == reply
    assert "elicitation" in fake.requests("initialize")[0]["clientCapabilities"]


async def test_without_a_callback_elicitation_is_not_offered_and_is_declined(session, fake):
    fake.script({"steps": [{"elicit": "Which colour?"}]})
    await session.prompt("go")
    assert "elicitation" not in fake.requests("initialize")[0]["clientCapabilities"]
    assert fake.answers[0]["result"] == {"action": "decline"}

"""Executables, logins and permission options."""

import itertools
import shlex

import pytest

from acp_bridge import Provider
from fake_providers import Fake
from tests.faults import chosen_session, lookalike_session
from tests.support import provider_for, raises, survivors

pytestmark = pytest.mark.anyio


async def test_a_shim_is_found_on_the_providers_path(bridge, fake, cwd, tmp_path):
    (shim := tmp_path / "agent").write_text(f'#!/bin/sh\nexec {shlex.join(fake.command)} "$@"\n')
    shim.chmod(0o755)
    env = fake.env | {"PATH": str(tmp_path)}
    provider = Provider(name="shimmed", command=["agent", "$HOME; a b"], env=env)
    session = await bridge.create_session(provider, cwd=cwd)
    assert (await session.prompt("hi")).text == "fake-small heard: hi"
    assert fake.starts[0].argv == ["fake", "$HOME; a b"]


@pytest.mark.parametrize("mode", [0o644, 0o755], ids=["not executable", "no such interpreter"])
async def test_a_file_that_cannot_run_is_named(bridge, cwd, tmp_path, mode):
    (broken := tmp_path / "agent").write_text(f"#!{tmp_path}/missing\n")
    broken.chmod(mode)
    session = await bridge.create_session(Provider(name="broken", command=[broken]), cwd=cwd)
    with raises("provider_not_installed", "agent"):
        await session.prompt("hi")


@pytest.mark.parametrize(
    ("profile", "hint"),
    [
        ("fake", "Log in"),
        ("fake-claude", "ANTHROPIC_API_KEY"),
        ("fake-codex", "codex login"),
        ("fake-gemini", "GEMINI_API_KEY"),
    ],
)
async def test_no_login_is_begun_unasked(bridge, tmp_path, cwd, profile, hint):
    fake = Fake(tmp_path / "locked", profile)
    fake.script({"on": "authenticate", "steps": [{"do": "hang"}]}, auth_required=True)
    session = await bridge.create_session(provider_for(fake), cwd=cwd)
    with raises("auth_required", hint):
        await session.prompt("hi")
    assert (fake.requests("authenticate"), survivors(fake)) == ([], [])
    fake.script()
    assert (await session.prompt("hi")).text.endswith("heard: hi")


async def test_a_provider_that_waits_for_a_browser_login_is_stopped(bridge, cwd):
    fake, session = await lookalike_session(bridge, cwd, "gemini")
    invitation = {"raw": "Please visit the following URL:\n"}
    fake.script({"on": "session/new", "steps": [invitation, {"do": "hang"}]})
    with raises("auth_required", "GEMINI_API_KEY"):
        await session.prompt("hi")
    assert survivors(fake) == []


async def test_permission_options_are_chosen_by_kind(bridge, fake, cwd):
    misleading = {"allow_once": "reject", "allow_always": "0", "reject_once": "allow"}
    options = [{"kind": kind, "optionId": id_} for kind, id_ in misleading.items()]
    steps = [
        {"permission": "Do it", "kind": kind, "options": order}
        for order in itertools.permutations(options)
        for kind in ("read", "execute")
    ]
    fake.script({"steps": steps})
    await (await chosen_session(bridge, fake, cwd)).prompt("hi")
    picked = [answer["result"]["outcome"]["optionId"] for answer in fake.answers]
    assert picked == ["reject", "allow"] * 6

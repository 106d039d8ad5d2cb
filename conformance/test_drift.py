"""Each fake answers as its real CLI does: capabilities, options, error codes and order."""

import time

import pytest

from acp_bridge import Provider
from acp_bridge.testing._subject import Subject
from conformance.probe import survey
from conformance.versions import SHARED_ENV, WITH_LOOK_ALIKE
from fake_providers import Fake

pytestmark = pytest.mark.anyio


def differences(real, fake, path=""):
    if isinstance(real, list) and isinstance(fake, list) and len(real) == len(fake):
        real, fake = dict(enumerate(real)), dict(enumerate(fake))
    if isinstance(real, dict) and isinstance(fake, dict):
        for key in real | fake:
            yield from differences(real.get(key, ...), fake.get(key, ...), f"{path}/{key}")
    elif real != fake:
        yield f"{path}: the real one has {real!r:.200}, the fake {fake!r:.200}"


def as_fake(home, profile, version, **env):
    command = Fake(home, profile, version).command
    return Subject(Provider(name=profile, command=command), env=env)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("cli", WITH_LOOK_ALIKE, ids=lambda cli: cli.id, indirect=True)
async def test_the_fake_answers_as_the_real_cli_does(cli, tmp_path):
    while True:
        minute = time.time() // 60
        real = await survey(Subject(cli.provider, env=SHARED_ENV))
        # It names a session's file by the clock's minute, so a load in another ends otherwise.
        if cli.id != "gemini-0.47" or time.time() // 60 == minute:
            break
    fake = await survey(
        as_fake(tmp_path, f"fake-{cli.name}", cli.package.version, CLAUDE_CODE_MAX_RETRIES="0")
    )
    if found := list(differences(real, fake)):
        pytest.fail("\n".join(found), pytrace=False)


async def test_the_survey_tells_two_versions_of_one_cli_apart(tmp_path):
    newer = await survey(as_fake(tmp_path, "fake-gemini", "0.72.0"))
    older = await survey(as_fake(tmp_path, "fake-gemini", "0.47.0"))
    found = "\n".join(differences(newer, older))
    assert "/HTTP 429/error/code: the real one has 429, the fake 500" in found
    assert "/new/result/models/availableModels/4/modelId" in found
    assert "/default model/before the reply" in found

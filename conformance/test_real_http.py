"""`serve --http`, from a config file to the model's API."""

import os

import pytest

from conformance.real import ANSWER, models_of, processes_in
from conformance.test_real_serve import config_for
from fake_providers.stubs import WriteFile
from tests.asgi.support import command

pytestmark = pytest.mark.anyio

WRITING_MODE = {"claude": "acceptEdits", "codex": "agent", "gemini": "yolo"}


async def test_a_deferred_model_runs_the_first_turn_and_nothing_is_written(current_cli, tmp_path):
    name, (model, model_id) = current_cli.name, models_of(current_cli)[0]
    with current_cli.rig() as rig:
        (config := tmp_path / "config.toml").write_text(config_for(rig.provider))
        # TOML cannot unset a variable, so the server must not have those that the rig unsets.
        env = {key: v for key, v in os.environ.items() if rig.provider.env.get(key, v)}
        async with command(rig.cwd, "--config", config, env=env) as client:
            await client.create(provider=name, permissions="ask")
            assert (await client.call("set_model", "s", model=model))["status"] == "deferred"
            mode = {"config_id": "mode", "value": WRITING_MODE[name]}
            assert await client.kind("set_config_option", "s", **mode) == "forbidden"
            assert not await client.call("has_live_session", "s") and not processes_in(rig)

            first = await client.call("result", "s", turn_id=await client.submit("hi"))
            [sent] = rig.stub.turns
            assert sent.model == first["model"] and sent.model.startswith(model_id)
            events = [entry["event"] for entry in await client.entries()]
            assert [event["text"] for event in events if event["kind"] == "text"] == [ANSWER]

            rig.stub.script(WriteFile(notes := rig.cwd / "notes.txt"))
            turn = await client.submit("Take notes.")
            question = (await client.entries(until="question"))[-1]["event"]
            asked = {"question_id": question["question_id"]}
            assert await client.kind("answer", "s", **asked, value=True) == "forbidden"
            await client.call("answer", "s", **asked, value=False)
            assert len((await client.call("result", "s", turn_id=turn))["denied"]) == 1
        assert (client.process.returncode, processes_in(rig), notes.exists()) == (0, [], False)

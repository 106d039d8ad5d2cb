"""Random overlapping calls give the same models on every face, and none hangs.

Each session is first given a turn that stalls. The calls are made behind it, without waiting for
each other, and then it is cancelled. So their order alone decides which model each prompt gets.
"""

import random
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

import anyio
import pytest

from acp_bridge import Bridge
from tests.rpc.test_serve import connected
from tests.support import provider_for, survivors, until

pytestmark = pytest.mark.anyio

MODELS = ["fake-small", "fake-large", "fake-third", "fake-fourth"]
SESSIONS = "abc"
TURNS = ["prompt", "stream", "time_out", "call_back"]
BARRIERS = ["switch", "fork", "start", "suspend"]


class Call(NamedTuple):
    action: str
    session: str
    text: str
    model: str


def random_calls(seed):
    rng = random.Random(seed)
    actions = [*TURNS, *BARRIERS, *["set_model"] * 8, *rng.choices(TURNS + BARRIERS, k=6)]
    rng.shuffle(actions)
    return [
        Call(action, rng.choice(SESSIONS), f"{action}-{n}.", rng.choice(MODELS))
        for n, action in enumerate(actions)
    ]


def expected_models(calls):
    """A prompt gets the last change before the next call that needs the session to itself."""
    expected = {}
    for key in SESSIONS:
        model, waiting = MODELS[0], []
        for call in (call for call in calls if call.session == key):
            if call.action in TURNS:
                waiting.append(call.text)
            if call.action in BARRIERS:
                expected |= dict.fromkeys(waiting, model)
                waiting = []
            if call.action in ("set_model", "switch"):
                model = call.model
            if call.action == "fork":
                expected[call.text] = model
        expected |= dict.fromkeys(waiting, model)
    return expected


def asked(turn):
    """Without a transcript that rode along."""
    return turn.prompt[-1]["text"]


class Python:
    def __init__(self, bridge):
        self.bridge, self.sessions = bridge, {}

    async def create(self, key, cwd, model):
        async def permissions(request):
            return bool(await self.call("prompt", "helper", content="help"))

        self.sessions[key] = await self.bridge.create_session(
            "fake", cwd=cwd, name=key, model=model, permissions=permissions
        )

    async def call(self, method, key, **params):
        result = await getattr(self.sessions[key], method)(**params)
        if method == "fork":
            self.sessions[result.name] = result
        return result

    async def stream(self, key, text):
        async with self.sessions[key].stream(text) as turn:
            async for _ in turn:
                pass

    async def give_up(self, key, scope):
        scope.cancel()


class Serve:
    def __init__(self, client):
        self.client = client

    async def create(self, key, cwd, model):
        params = {"provider": "fake", "cwd": str(cwd), "name": key, "model": model}
        await self.client.call("create_session", permissions="ask", **params)

    async def call(self, method, key, **params):
        return await self.client.call(method, key, **params)

    async def stream(self, key, text):
        await self.call("prompt", key, content=text)

    async def give_up(self, key, scope):
        await self.call("cancel", key)

    async def answer_questions(self):
        answered = 0
        while True:
            await until(lambda n=answered: len(self.client.calls("request_permission")) > n, 100)
            await self.call("prompt", "helper", content="help")
            question = self.client.calls("request_permission")[answered]
            self.client.write({"jsonrpc": "2.0", "id": question["id"], "result": True})
            answered += 1


@asynccontextmanager
async def open_face(name, bridge):
    if name == "python":
        yield Python(bridge)
        return
    async with connected(bridge) as client, anyio.create_task_group() as tasks:
        tasks.start_soon((face := Serve(client)).answer_questions)
        yield face
        tasks.cancel_scope.cancel()


async def carry_out(face, fake, call, task_status):
    action, key, text, model = call

    async def give_up_once_sent(scope):
        await until(lambda: text in map(asked, fake.turns), 100)
        await face.give_up(key, scope)

    async with anyio.create_task_group() as tasks:
        task_status.started()  # the call takes its place before anything else runs
        if action == "time_out":
            tasks.start_soon(give_up_once_sent, tasks.cancel_scope)
        if action == "stream":
            await face.stream(key, text)
        elif action in (*TURNS, "hold"):
            await face.call("prompt", key, content=text)
        elif action == "set_model":
            await face.call("set_model", key, model=model)
        elif action == "switch":
            await face.call("switch_provider", key, provider="fake", model=model)
        elif action == "fork":
            await face.call("fork", key, name=text)
            await face.call("prompt", text, content=text)
        else:
            await face.call(action, key)


@pytest.mark.parametrize("max_live", [1, 2, 3])
@pytest.mark.parametrize(
    ("name", "anyio_backend"), [("python", "asyncio"), ("python", "trio"), ("serve", "asyncio")]
)
@pytest.mark.slow
async def test_overlapping_calls_run_the_same_models_on_every_face(fake, cwd, name, max_live):
    calls = random_calls(seed=max_live)
    fake.script(
        *(
            {"match": c.text, "times": 1, "steps": [{"do": "stall"}]}
            for c in calls
            if c.action == "time_out"
        ),
        *(
            {"match": c.text, "times": 1, "steps": [{"permission": "Help"}]}
            for c in calls
            if c.action == "call_back"
        ),
        {"match": "hold", "times": 3, "steps": [{"do": "stall"}]},
        models={model: {} for model in MODELS},
    )
    async with (
        Bridge(providers=[provider_for(fake)], persist=False, max_live=max_live) as bridge,
        open_face(name, bridge) as face,
    ):
        for key in [*SESSIONS, "helper"]:
            await face.create(key, cwd, MODELS[0])
        with anyio.fail_after(100):
            async with anyio.create_task_group() as tasks:
                for call in [*(Call("hold", key, "hold", "") for key in SESSIONS), *calls]:
                    await tasks.start(partial(carry_out, face, fake, call))
                for key in SESSIONS:
                    await face.call("cancel", key)

    ran = [(asked(turn), turn.model) for turn in fake.turns if turn.text not in ("hold", "help")]
    assert sorted(ran) == sorted(expected_models(calls).items())
    helped = [turn for turn in fake.turns if turn.text == "help"]
    assert len(helped) == sum(call.action == "call_back" for call in calls)
    assert not survivors(fake)
